/** A card's panes, but for the log. */

import { bytes, count, memorySize, short, span } from '../format';
import type { Job, Usage } from '../model';
import { Charts } from './chart';
import { Hint, StatusText } from './controls';

function total(amounts: (number | null)[]): number | null {
  const known = amounts.filter((amount) => amount !== null);
  return known.length ? known.reduce((a, b) => a + b) : null;
}

/** Such as "CPU 1.9 · Memory 3.1 GiB · GPU 87%, 11 GiB". */
export function usageText(usages: (Usage | null)[]): string {
  const known = usages.filter((usage) => usage !== null);
  const gpus = known.flatMap((usage) => usage.gpus);
  const [cpu, memory] = [total(known.map((usage) => usage.cpu)), total(known.map((usage) => usage.memory))];
  const [load, gpuMemory] = [total(gpus.map((gpu) => gpu.load)), total(gpus.map((gpu) => gpu.memory))];
  const gpu = [load !== null && `${Math.round(load / gpus.length)}%`, gpuMemory !== null && memorySize(gpuMemory)];
  return [
    cpu !== null && `CPU ${cpu.toFixed(1)}`,
    memory !== null && `Memory ${memorySize(memory)}`,
    gpu.some(Boolean) && `GPU ${gpu.filter(Boolean).join(', ')}`,
  ]
    .filter(Boolean)
    .join(' · ');
}

export function Metrics({ job }: { job: Job }) {
  return (
    <>
      <Charts charts={job.charts} formatX={short} />
      {job.chart_hints.map((hint) => (
        <Hint key={hint}>{hint}</Hint>
      ))}
      {!job.charts.length && !job.chart_hints.length && (
        <Hint>
          No metrics. Use a TensorBoard <code>SummaryWriter</code>, or <code>from jupyter_trainer import this_job</code>{' '}
          and call <code>this_job.report(loss=…)</code>.
        </Hint>
      )}
    </>
  );
}

export function Instances({ job }: { job: Job }) {
  const facts = [
    job.image,
    `${count(job.nproc, 'rank')} each`,
    job.gpus && count(job.gpus, 'GPU'),
    `${bytes(job.bytes_sent)} sent`,
  ];
  return (
    <>
      <table class="jt-table">
        <thead>
          <tr>
            <th>Instance</th>
            <th>Status</th>
            <th>Node</th>
            <th>Latest use</th>
          </tr>
        </thead>
        <tbody>
          {job.instances.map((instance) => (
            <tr key={instance.name}>
              <td>{instance.name}</td>
              <td>
                <StatusText status={instance.status} />
              </td>
              <td>{instance.node ?? '–'}</td>
              <td>{usageText([instance.usage]) || '–'}</td>
            </tr>
          ))}
        </tbody>
      </table>
      <Hint>{facts.filter(Boolean).join(' · ')}</Hint>
      <Charts charts={job.loads} formatX={span} startsAtZero />
    </>
  );
}

export function Events({ job }: { job: Job }) {
  return (
    <table class="jt-table">
      <tbody>
        {job.events.map((event, i) => (
          <tr key={i}>
            <td class="jt-dim">{new Date(event.time * 1000).toLocaleTimeString()}</td>
            <td>{event.kind}</td>
            <td class="jt-wide">{event.text}</td>
          </tr>
        ))}
      </tbody>
    </table>
  );
}
