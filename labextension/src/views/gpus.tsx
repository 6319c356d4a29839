/** The GPUs of this machine or of a cluster: as a table under a cell, and as a list in the sidebar. */

import { useState } from 'preact/hooks';
import { count, memorySize } from '../format';
import type { Counts, Device, Machine, Place } from '../model';
import { Bar, Hint } from './controls';

const FIRST_ROWS = 12;
const COLUMNS = ['Node', 'Address', 'Role', 'Status', 'GPU model', 'Total', 'Allocated', 'Free', ''];

function freeText({ gpus_total: total, gpus_free: free }: Counts): string {
  if (!total) return total === null ? 'unknown' : 'no GPU';
  return free === null
    ? `${count(total, 'GPU')}, free unknown`
    : `${free.toLocaleString('en')} of ${total.toLocaleString('en')} free`;
}

function Taken({ gpus_total: total, gpus_free: free }: Counts) {
  return total && free !== null ? <Bar share={1 - free / total} label="GPUs that are not free" /> : null;
}

export function Gpus({ place, isNarrow }: { place: Place; isNarrow?: boolean }) {
  const [showsAll, setShowsAll] = useState(false);
  const byFree = (a: Machine, b: Machine) =>
    (b.gpus_free ?? 0) - (a.gpus_free ?? 0) || (b.gpus_total ?? 1) - (a.gpus_total ?? 1);
  const nodes = place.nodes.filter((node) => !isNarrow || node.gpus_total !== 0).sort(byFree);
  const shown = showsAll ? nodes : nodes.slice(0, FIRST_ROWS);
  return (
    <section class="jt-gpus" aria-label={`GPUs: ${place.place}`}>
      <header class="jt-row">
        <b class="jt-fill" title={place.place}>
          {place.place}
        </b>
        <span>{freeText(place)}</span>
      </header>
      {isNarrow
        ? shown.map((node) => <Entry key={node.name} node={node} />)
        : shown.length > 0 && <Table nodes={shown} />}
      {shown.length < nodes.length && (
        <button type="button" class="jt-button" onClick={() => setShowsAll(true)}>
          Show all {count(nodes.length, 'node')}
        </button>
      )}
      {nodes
        .flatMap((node) => node.devices)
        .map((device) => (
          <DeviceRow key={device.index} device={device} />
        ))}
      {place.notes.map((note) => (
        <Hint key={note}>{note}</Hint>
      ))}
      {place.quotas.map((quota, i) => (
        <Hint key={i}>
          Quota for {quota.resource}: {quota.allocated} of {quota.total} used, {quota.free} left.
        </Hint>
      ))}
      {place.own_use !== null && <Hint>GPUs held in this namespace: {place.own_use}.</Hint>}
    </section>
  );
}

/** The names to ask for, unless `--gpus` alone does. */
function Kinds({ node }: { node: Machine }) {
  const pools = node.pools.filter((pool) => pool.total);
  if (pools.every((pool) => pool.resource === 'nvidia.com/gpu')) return null;
  return pools.map((pool) => (
    <div key={pool.resource} class="jt-dim">
      {pool.resource}: {pool.free ?? 'unknown'} of {pool.total} free
    </div>
  ));
}

function Table({ nodes }: { nodes: Machine[] }) {
  return (
    <table class="jt-table">
      <thead>
        <tr>
          {COLUMNS.map((name) => (
            <th key={name}>{name}</th>
          ))}
        </tr>
      </thead>
      <tbody>
        {nodes.map((node) => (
          <tr key={node.name}>
            {[node.name, node.address, node.role, node.status].map((text, i) => (
              <td key={i}>{text || '–'}</td>
            ))}
            <td>
              {node.gpu_model || (node.pools.length ? '' : '–')}
              <Kinds node={node} />
            </td>
            {[node.gpus_total, node.gpus_allocated, node.gpus_free].map((amount, i) => (
              <td key={i}>{amount ?? 'unknown'}</td>
            ))}
            <td>
              <Taken {...node} />
            </td>
          </tr>
        ))}
      </tbody>
    </table>
  );
}

function Entry({ node }: { node: Machine }) {
  return (
    <div class="jt-node">
      <div class="jt-row">
        <span class="jt-fill" title={node.name}>
          {node.name}
        </span>
        <span>{freeText(node)}</span>
      </div>
      <Taken {...node} />
      <div class="jt-dim">{[node.gpu_model, node.status, node.role, node.address].filter(Boolean).join(' · ')}</div>
      <Kinds node={node} />
    </div>
  );
}

function DeviceRow({ device: { index, memory_used: used, memory_total: total, load, users } }: { device: Device }) {
  const memory = used === null || total === null ? 'memory unknown' : `${memorySize(used)} of ${memorySize(total)}`;
  return (
    <Hint>
      GPU {index}: {memory}, load {load === null ? 'unknown' : `${load}%`}, {users.join(', ') || 'free'}
    </Hint>
  );
}
