/** What has changed from one run to another: inputs, options and lines of code. */

import type { Change, CodeChange, Difference } from '../model';
import { Hint } from './controls';

interface Props {
  difference: Difference;
  from: string;
  to: string;
}

export function Changes({ difference: { inputs, options, code, unrecorded }, from, to }: Props) {
  const changes: Change[] = [...inputs, ...options];
  return (
    <section class="jt-changes" aria-label={`Changes from ${from} to ${to}`}>
      <table class="jt-table">
        <thead>
          <tr>
            <th>Changes</th>
            <th>
              <del>− {from}</del>
            </th>
            <th>
              <ins>+ {to}</ins>
            </th>
          </tr>
        </thead>
        <tbody>
          {changes.map(({ name, before, after }) => (
            <tr key={name}>
              <th scope="row">{name}</th>
              <td>{before}</td>
              <td>{after}</td>
            </tr>
          ))}
        </tbody>
      </table>
      {code.map((change) => (
        <Hunks key={change.part} {...change} />
      ))}
      {unrecorded.length > 0 ? (
        <Hint>The inputs and helpers of {unrecorded.join(' and ')} were not recorded, so they may differ too.</Hint>
      ) : (
        !code.length && (
          <Hint>Their cell, functions and modules are the same. Arrays, models and files are not compared.</Hint>
        )
      )}
    </section>
  );
}

function Hunks({ part, lines }: CodeChange) {
  return (
    <section class="jt-hunks" aria-label={part}>
      <b>{part}</b>
      <pre>
        {lines.map((line, i) => {
          const start = /^@@ \S+ \+(\d+)/.exec(line)?.[1];
          const Line = line.startsWith('+') ? 'ins' : line.startsWith('-') ? 'del' : 'span';
          if (!start) return <Line key={i}>{line}</Line>;
          return (
            Number(start) > 1 && (
              <span key={i} class="jt-dim">
                ⋯ line {start}
              </span>
            )
          );
        })}
      </pre>
    </section>
  );
}
