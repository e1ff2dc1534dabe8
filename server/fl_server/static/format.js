const significant = (digits, notation) =>
  new Intl.NumberFormat("en", { maximumSignificantDigits: digits, notation }).format;
const [three, four, scientific] = [significant(3), significant(4), significant(3, "scientific")];

export const count = new Intl.NumberFormat("en").format;
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function figure(value) {
  if (value === null || value === undefined) return "–";
  const size = Math.abs(value);
  return size && (size < 1e-4 || size >= 1e6) ? scientific(value).toLowerCase() : four(value);
}

export function bytes(size) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const step = Math.min(Math.floor(Math.log10(size || 1) / 3), units.length - 1);
  return `${three(size / 1000 ** step)} ${units[step]}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(Math.max(seconds, 0) * 1000)} ms`;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  if (seconds < 100) return `${Math.round(seconds)} s`;
  if (seconds < 6000) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${three(seconds / 3600)} h` : `${three(seconds / 86400)} days`;
}

export const ago = (seconds) => (seconds < 5 ? "just now" : `${duration(seconds)} ago`);
export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;

export function someOf(names) {
  const shown = names.slice(0, 2).join(", ");
  return names.length > 2 ? `${shown} and ${count(names.length - 2)} more` : shown;
}
