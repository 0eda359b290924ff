// The network map, in rings: bootstraps in the middle, then trainers, then rollout nodes, then those too many to draw.

import { h, render } from "./dom.js";
import { bytes, counted } from "./format.js";

const RINGS = { bootstrap: [22, 0], trainer: [84, 0], rollout: [124, 0.5] }; // radius, and turn in places
const CROWD_RING = [148, 176];
const MAX_LABELLED = 12;
const MIN_TRANSFER = 2000; // bytes a second, which is more than heartbeats take
const GOLDEN_ANGLE = Math.PI * (3 - Math.sqrt(5));

const polar = (radius, angle) => ({ x: Math.round(-radius * Math.cos(angle)), y: Math.round(-radius * Math.sin(angle)) });

export function showMap({ map: { nodes, me, links, crowd, bytes_per_second: traffic } }) {
  const isRoomy = nodes.length <= MAX_LABELLED;
  const stretch = crowd ? 1 : 1.35; // without a crowd around them, the rings can use the card's width
  const places = nodes.map((node) => placeOf(node, nodes)).map(({ x, y }) => ({ x: Math.round(x * stretch), y }));
  const reach = crowd ? CROWD_RING[1] + 4 : 160;
  const label = `${counted(nodes.filter(({ online }) => online).length + crowd.length, "peer")} online. The table of peers lists them.`;
  render(
    "map",
    h(
      "svg",
      { viewBox: `-210 ${-reach} 420 ${2 * reach}`, role: "img", "aria-label": label },
      h("g.crowd", [...crowd].map((role, place) => dot(role, place, crowd.length))),
      h("g", links.map((link) => linkPath(link, nodes, places, isRoomy))),
      h("g", nodes.map((node, place) => nodeMarker(node, places[place], place === me, isRoomy))),
    ),
  );
  render("traffic", traffic > 0 && `${bytes(traffic)}/s in transit †`);
}

function placeOf(node, nodes) {
  const ofRole = nodes.filter(({ role }) => role === node.role);
  const [radius, turn] = RINGS[node.role];
  if (node.role === "bootstrap" && ofRole.length === 1) return polar(0, 0);
  return polar(radius, (2 * Math.PI * (ofRole.indexOf(node) + turn)) / Math.max(2, ofRole.length));
}

function dot(role, place, count) {
  const [inner, outer] = CROWD_RING;
  const { x, y } = polar(inner + ((outer - inner) * (place + 0.5)) / count, place * GOLDEN_ANGLE);
  return h(`circle.${role === "t" ? "trainer" : "rollout"}`, { cx: x, cy: y, r: count > 300 ? 1.6 : 2.6 });
}

function linkPath({ from, to, relayed, bytes_per_second: rate }, nodes, places, isRoomy) {
  const [a, b] = [places[from], places[to]];
  const bend = (nodes[from].role === nodes[to].role ? 0.28 : 0.08) * Math.sign(to - from); // around what lies between
  const d = `M${a.x} ${a.y}Q${(a.x + b.x) / 2 + bend * (b.y - a.y)} ${(a.y + b.y) / 2 - bend * (b.x - a.x)} ${b.x} ${b.y}`;
  const width = Math.min(7, 2.5 + Math.log10(rate / MIN_TRANSFER)) * (isRoomy ? 1 : 0.5);
  return h(
    `g.link.${relayed ? "relayed" : "direct"}`,
    h("title", `${nodes[from].name} → ${nodes[to].name}: ${bytes(rate)}/s, ${relayed ? "relayed" : "direct"}`),
    h("path", { d }),
    rate >= MIN_TRANSFER && h("path.flow", { d, "stroke-width": width.toFixed(1) }),
  );
}

function nodeMarker({ name, label, role, online, agrees }, { x, y }, isMe, isRoomy) {
  const r = (role === "trainer" ? 13 : 10) * (isRoomy ? 1 : 0.6);
  const shapes = {
    trainer: () => h("rect.body", { x: -r, y: -r, width: 2 * r, height: 2 * r, rx: r / 2.5 }),
    rollout: () => h("circle.body", { r }),
    bootstrap: () => h("rect.body", { x: -r, y: -r, width: 2 * r, height: 2 * r, rx: 2, transform: "rotate(45) scale(0.85)" }),
  };
  return h(
    `g.node.${role}.${!online ? "gone" : agrees === false ? "differs" : ""}`,
    { transform: `translate(${x} ${y})` },
    h("title", `${name} (${role}${isMe ? ", this node" : ""}${online ? "" : ", not online"})`),
    isMe && h("circle.halo", { r: r + 7 }),
    shapes[role](),
    isRoomy && h("text", { y: y < -20 ? -r - 9 : r + (isMe ? 21 : 17) }, label),
  );
}
