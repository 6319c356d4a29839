/** Numbers as text. */

export function span(seconds: number): string {
  const [s, m, h, d] = [1, 60, 3600, 86400].map((unit) => Math.floor(Math.max(0, seconds) / unit)) as Four;
  return d ? `${d}d ${h % 24}h` : h ? `${h}h ${m % 60}m` : m ? `${m}m ${s % 60}s` : `${s}s`;
}

type Four = [number, number, number, number];

/** For files and variables, in the units that the kernel's messages use. */
export function bytes(size: number): string {
  return scaled(size, 1000, ['B', 'kB', 'MB', 'GB', 'TB']);
}

/** For RAM and GPUs, in the units that `--memory` and nvidia-smi use. */
export function memorySize(size: number): string {
  return scaled(size, 1024, ['B', 'KiB', 'MiB', 'GiB', 'TiB']);
}

function scaled(size: number, base: number, units: string[]): string {
  const power = units.filter((_, i) => i && size >= base ** i).length;
  const amount = size / base ** power;
  return `${amount.toFixed(power && amount < 10 ? 1 : 0)} ${units[power]}`;
}

/** With enough digits to tell it from a value that is `step` away. */
export function short(value: number, step = Math.abs(value)): string {
  const size = Math.abs(value);
  const digits = size ? Math.min(15, Math.max(3, Math.ceil(Math.log10(size / step)) + 1)) : 1;
  if (size && (size < 1e-3 || size >= 1e12)) return Number(value.toPrecision(digits)).toExponential();
  return value.toLocaleString('en', {
    notation: size >= 1e4 && digits <= 4 ? 'compact' : 'standard',
    maximumSignificantDigits: digits,
  });
}

/** In the browser's time zone, as in "2030-01-31 09:05". */
export function dateText(ms: number): string {
  const shifted = new Date(ms - new Date(ms).getTimezoneOffset() * 60_000);
  return shifted.toISOString().slice(0, 16).replace('T', ' ');
}

export function count(amount: number, noun: string): string {
  return `${amount.toLocaleString('en')} ${noun}${amount === 1 ? '' : noun.endsWith('ch') ? 'es' : 's'}`;
}

/** Without the progress bar that the text has for terminals. */
export function reason(text: string): string {
  return text.replace(/▕.*▏ /, '');
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
