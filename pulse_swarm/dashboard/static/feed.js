// Keeps the sections of the page's data up to date. The server sends only those that have changed.

const POLL_MS = 800;
const TIMEOUT_MS = 4000;

/** Calls `onData(sections, changedNames)` after each answer, and `onSilence(seconds)` after each failure. */
export function follow(view, onData, onSilence) {
  const sections = {};
  let have = "";
  let heard = null;
  let timer;
  let latest = 0;

  async function ask() {
    const query = new URLSearchParams(Object.entries({ ...view, have }).filter(([, value]) => value != null));
    try {
      const response = await fetch(`sections?${query}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
      return response.ok ? await response.json() : null;
    } catch {
      return null;
    }
  }

  async function poll() {
    clearTimeout(timer);
    const turn = ++latest;
    const answer = await ask();
    if (turn !== latest) return;
    if (!document.hidden) timer = setTimeout(poll, POLL_MS);
    if (!answer) return onSilence(heard && (Date.now() - heard) / 1000);
    [have, heard] = [answer.have, Date.now()];
    onData(Object.assign(sections, answer.sections), Object.keys(answer.sections));
  }

  document.addEventListener("visibilitychange", () => document.hidden || poll());
  poll();
  return (changes) => {
    Object.assign(view, changes);
    poll();
  };
}
