// Keeps the sections of the page's data up to date. The server sends only those that have changed.

const POLL_MS = 800;
const HIDDEN_POLL_MS = 30_000; // for the tab's title
const TIMEOUT_MS = 4000;
const MIN_PATIENCE_MS = 500;

/** Calls `onData(sections, changedNames)` after each answer, and `onSilence(sections, seconds)` while there is none. */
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

  const complain = () => onSilence(sections, heard && (Date.now() - heard) / 1000);

  async function poll() {
    clearTimeout(timer);
    const turn = ++latest;
    // After a sleep or in a tab that was hidden, what is shown is old already, and must not wait out the timeout.
    if (heard && !document.hidden) timer = setTimeout(complain, Math.max(MIN_PATIENCE_MS, heard + TIMEOUT_MS - Date.now()));
    const answer = await ask();
    if (turn !== latest) return;
    clearTimeout(timer);
    timer = setTimeout(poll, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
    if (!answer) return complain();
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
