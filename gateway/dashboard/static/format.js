export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), 4);
  return `${(count / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
export const percent = (fraction) => `${Math.round(fraction * 100)}%`;

export const PHASES = ["queue", "load", "prefill", "decode"];
export const phaseTimes = (receipt) => PHASES.map((phase) => `${phase} ${duration(receipt[`${phase}_ms`])}`);
