// Polls the server for the sections of the page's data. It sends only those that have changed.

const POLL_MS = 800;
const HIDDEN_POLL_MS = 30_000; // for the tab's title
const TIMEOUT_MS = 4000;
const MIN_WAIT_MS = 500;

/**
 * Calls `onData(sections, changedNames)` after each answer, and `onNoAnswer(sections, seconds)` while there is none.
 * Returns a function that changes fields of `query` and polls at once.
 */
export function startPolling(query, onData, onNoAnswer) {
  const sections = {};
  let have = "";
  let answeredAt = null;
  let timer;
  let latest = 0;

  async function ask() {
    const search = new URLSearchParams(Object.entries({ ...query, have }).filter(([, value]) => value != null));
    try {
      const response = await fetch(`sections?${search}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
      return response.ok ? await response.json() : null;
    } catch {
      return null;
    }
  }

  const reportNoAnswer = () => onNoAnswer(sections, answeredAt && (Date.now() - answeredAt) / 1000);

  async function poll() {
    clearTimeout(timer);
    const turn = ++latest;
    // After a sleep or in a tab that was hidden, what is shown is old already, and must not wait out the timeout.
    if (answeredAt && !document.hidden) timer = setTimeout(reportNoAnswer, Math.max(MIN_WAIT_MS, answeredAt + TIMEOUT_MS - Date.now()));
    const answer = await ask();
    if (turn !== latest) return;
    clearTimeout(timer);
    timer = setTimeout(poll, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
    if (!answer) return reportNoAnswer();
    [have, answeredAt] = [answer.have, Date.now()];
    onData(Object.assign(sections, answer.sections), Object.keys(answer.sections));
  }

  document.addEventListener("visibilitychange", () => document.hidden || poll());
  poll();
  return (changes) => {
    Object.assign(query, changes);
    poll();
  };
}
