// The bytes on each channel against dense, and the reason for the gap: how few weights change.

import { h, render } from "./dom.js";
import { NONE, bytes, percent, saving } from "./format.js";

const CHANNELS = {
  updates: ["Trainer updates", "dense DiLoCo"],
  patches: ["Weight patches", "full checkpoints"],
};

export function showBandwidth({ summary, curves }) {
  const channels = Object.entries(CHANNELS).map(([id, names]) => channel(id, names, summary.bytes[id]));
  render("bandwidth", channels, changed(curves.changed.filter((share) => share != null)));
}

function channel(id, [name, baseline], sizes) {
  const { sent, dense } = sizes;
  const bar = (kind, size, label) => [
    h("span.bar", h(`i.${kind}`, { style: `width: ${((100 * size) / Math.max(sent, dense)).toFixed(1)}%` })),
    h("span.note", `${bytes(size)} ${label}`),
  ];
  return h(
    "div.channel",
    { id },
    h("p", name, h("strong", sent ? saving(sizes) : NONE)),
    sent ? h("div.sizes", bar("sent", sent, "sent"), bar("dense", dense, `as ${baseline}`)) : h("p.note", "None sent yet"),
  );
}

function changed(shares) {
  const latest = h("p", "Weights changed a round", h("strong", shares.length ? percent(shares.at(-1)) : NONE));
  return h("div.channel", { id: "changed" }, latest, shares.length > 1 && trend(shares));
}

function trend(shares) {
  const most = Math.max(...shares);
  const point = (share, place) => [(100 * place) / (shares.length - 1), 40 - (38 * share) / (most || 1)];
  const line = shares.map((share, place) => point(share, place).map((value) => value.toFixed(1)).join(" ")).join("L");
  const frame = { viewBox: "0 0 100 40", preserveAspectRatio: "none", "aria-hidden": true };
  return [
    h("svg.trend", frame, h("path.area", { d: `M0 40L${line}L100 40` }), h("path", { d: `M${line}` })),
    h("p.note", `By round; at most ${percent(most)}`),
  ];
}
