// Command lines with a Copy button, and the card with those that join the run.

import { h, onPress, render } from "./dom.js";

const COPIED_MS = 1500;

const TRAINER_TERMS = {
  open: "Anyone may.",
  approval: "It waits for the organiser's approval, unless you add their --invite.",
  private: "",
};

export function command(label, text) {
  return h("div.command", h("p", label), h("code", text), h("button", { type: "button", "data-copy": text, "aria-live": "polite" }, "Copy"));
}

export function showJoin({ run: { entry_point: address, access, has_code: hasCode } }) {
  if (!address) return render("commands", h("p.empty", "This node knows no address to join at."));
  const join = (role, name, about) => command([h("b", name), h("span.note", about)], `pulse-node --role ${role} --bootstrap ${address}`);
  const consent = hasCode ? " It asks before it runs the organiser's reward code." : "";
  render(
    "commands",
    join("rollout", "Rollout node", "Samples for the trainers, in little memory, and runs no code of the run's."),
    join("trainer", "Trainer", `Learns from the samples. ${TRAINER_TERMS[access]}${consent}`),
    access === "private" && h("p.note", "The run is private: add the organiser's --invite, or wait for their approval."),
    /^\/(ip4\/127\.|ip6\/::1\/)/.test(address) && h("p.note", "That address works only on the machine that serves this page."),
  );
}

onPress("copy", async (text, button) => {
  button.textContent = (await copy(text, button.previousElementSibling)) ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
});

/** Copies text. A page served over plain HTTP from another machine has no clipboard API, and copies a selection. */
async function copy(text, element) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    getSelection().selectAllChildren(element);
    return document.execCommand("copy");
  }
}
