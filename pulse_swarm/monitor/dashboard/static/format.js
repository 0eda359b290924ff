// Formats numbers, sizes, durations and lists of names.

export const NONE = "–";

const significant = (digits) => new Intl.NumberFormat("en", { maximumSignificantDigits: digits }).format;

export const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
export const rough = significant(3);
export const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
export const percent = (share) => `${significant(2)(100 * share)}%`;
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const short = (hash) => hash.slice(0, 10);

export function score(value) {
  if (value == null) return NONE;
  return Math.abs(value) < 1e4 ? value.toFixed(2) : value.toExponential(1);
}

/** Formats a metric, which may be of any size. */
export function figure(value) {
  if (value == null) return NONE;
  return value && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e5) ? Number(value.toPrecision(3)).toExponential() : rough(value);
}

export function bytes(count) {
  const units = ["B", "kB", "MB", "GB", "TB", "PB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log10(Math.max(count, 1)) / 3));
  return `${rough(count / 1000 ** power)} ${units[power]}`;
}

export function duration(seconds) {
  if (seconds < 10) return `${significant(2)(seconds)} s`;
  if (seconds < 120) return `${whole(seconds)} s`;
  if (seconds < 7200) return `${whole(seconds / 60)} min`;
  return seconds < 172800 ? `${whole(seconds / 3600)} h` : `${whole(seconds / 86400)} days`;
}

export function saving({ sent, dense }) {
  return dense >= sent ? `${rough(dense / sent)}× smaller` : `${rough(sent / dense)}× larger`;
}

/** Lists a few names, and says how many more there are. */
export function listed({ names, count }) {
  return names.join(", ") + (count > names.length ? ` and ${count - names.length} more` : "");
}
