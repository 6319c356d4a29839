/** The instances that wait for a next job, above the list of jobs. */

import { useState } from 'preact/hooks';
import { count, messageOf, span } from '../format';
import type { Warm } from '../model';
import { Button, Hint } from '../views/controls';

export function WarmInstances({ warm, end }: { warm: Warm[]; end(): Promise<void> }) {
  const [trouble, setTrouble] = useState('');
  if (!warm.length) return null;
  const action = { label: 'End all', hint: 'End the warm instances now. The next job then starts cold.', run: end };
  return (
    <section class="jt-warm" aria-label="Warm instances">
      <div class="jt-row">
        <span class="jt-fill">Warm instances</span>
        <Button action={action} onDone={(outcome) => setTrouble(outcome ? messageOf(outcome) : '')} />
      </div>
      {warm.map((each) => (
        <div key={each.name} class="jt-row jt-dim" title={`${each.name}: ${each.has}`}>
          <span class="jt-fill">
            {[each.backend, each.gpus && count(each.gpus, 'GPU'), each.has].filter(Boolean).join(' · ')}
          </span>
          <span>{span(each.ends_in_s).split(' ')[0]} left</span>
        </div>
      ))}
      {trouble && <Hint isTrouble>{trouble}</Hint>}
    </section>
  );
}
