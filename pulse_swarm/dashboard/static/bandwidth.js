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
  const most = Math.max(...shares) || 1;
  const points = shares.map((share, place) => `${((100 * place) / (shares.length - 1)).toFixed(1)} ${(40 - (38 * share) / most).toFixed(1)}`);
  const trend = h(
    "svg.trend",
    { viewBox: "0 0 100 40", preserveAspectRatio: "none", role: "img", "aria-label": `By round, at most ${percent(most)}` },
    h("path.area", { d: `M0 40L${points.join("L")}L100 40` }),
    h("path", { d: `M${points.join("L")}` }),
  );
  return h(
    "div.channel",
    { id: "changed" },
    h("p", "Weights changed a round", h("strong", shares.length ? percent(shares.at(-1)) : NONE)),
    shares.length > 1 && [trend, h("p.note", `By round, from 0 to ${percent(most)}`)],
  );
}
