/** The sessions, above the list of jobs, and what their buttons do. */

import { Dialog, showDialog } from '@jupyterlab/apputils';
import { useState } from 'preact/hooks';
import { bytes, count, messageOf, span } from '../format';
import type { Session } from '../model';
import { Button, Hint } from '../views/controls';
import type { Api } from './api';
import type { Kernels } from './kernels';
import type { Roster } from './roster';

export class SessionActions {
  constructor(
    private readonly kernels: Kernels,
    private readonly api: Api,
    private readonly roster: Roster,
  ) {}

  /** Into the kernel of the notebook or console that is in front. Gives what the fetch has warned of. */
  async fetch(session: string, names: string[]): Promise<string> {
    const words = ['fetch', `--session=${session}`, ...names.filter((name) => /^\p{ID_Continue}+$/u.test(name))];
    // After a restart the kernel may not have loaded the extension yet.
    const code = `get_ipython().extension_manager.load_extension("jupyter_trainer")
__import__("importlib").import_module("jupyter_trainer.frontend.cards").run_for_button(${JSON.stringify(words.join(' '))})`;
    return this.kernels.run(code, 'Fetch').finally(() => this.roster.refresh());
  }

  async end({ name, status, kept }: Session): Promise<void> {
    const canSave = kept.length > 0 && status === 'Idle';
    const discard = Dialog.warnButton({ label: kept.length ? 'Discard' : 'End' });
    const { button } = await showDialog({
      title: `End session ${name}?`,
      body: [
        status === 'Running' && 'A cell is running in it, and would be killed.',
        kept.length
          ? `It has ${kept.map((each) => each.name).join(', ')}. What is discarded is gone for good.`
          : 'Its processes end.',
      ]
        .filter(Boolean)
        .join(' '),
      buttons: [Dialog.cancelButton(), discard, ...(canSave ? [Dialog.okButton({ label: 'Save and End' })] : [])],
      defaultButton: 0,
    });
    if (!button.accept) return;
    await this.api.endSession(name, button.label === discard.label);
    await this.roster.refresh();
  }
}

export function Sessions({ sessions, actions }: { sessions: Session[]; actions: SessionActions }) {
  return (
    <>
      {sessions.map((session) => (
        <OneSession key={`${session.name} ${session.status === 'Saved'}`} session={session} actions={actions} />
      ))}
    </>
  );
}

function OneSession({ session, actions }: { session: Session; actions: SessionActions }) {
  const [trouble, setTrouble] = useState('');
  const onDone = (outcome: unknown) => setTrouble(outcome ? messageOf(outcome) : '');
  const { name, status, backend, gpus, idle_s, kept } = session;
  const fetchable = status === 'Lost' ? [] : kept.filter((each) => !each.obstacle).map((each) => each.name);
  const fetch = {
    label: 'Fetch',
    hint: 'Bring its values into the notebook.',
    run: () => actions.fetch(name, fetchable),
  };
  const end = { label: 'End', hint: 'End the session, and free its instances.', run: () => actions.end(session) };
  return (
    <section class="jt-warm" aria-label={`Session ${name}`}>
      <div class="jt-row">
        <span class="jt-fill">Session {name}</span>
        {fetchable.length > 0 && <Button action={fetch} onDone={onDone} />}
        <Button action={end} onDone={onDone} />
      </div>
      <div class="jt-row jt-dim" title={session.reason}>
        <span class="jt-fill">{[backend, gpus && count(gpus, 'GPU')].filter(Boolean).join(' · ')}</span>
        <span>{status === 'Idle' ? `Idle for ${span(idle_s).split(' ')[0]}` : status}</span>
      </div>
      {kept.map((each) => (
        <div key={each.name} class="jt-row jt-dim" title={each.obstacle || `${each.type}, made by job ${each.job}`}>
          <span class="jt-fill">{each.name}</span>
          <span>
            {each.bytes ? bytes(each.bytes) : each.type}
            {each.shared_with && `, ${bytes(each.shared_bytes)} of it in ${each.shared_with}`}
          </span>
        </div>
      ))}
      {trouble && <Hint isTrouble>{trouble}</Hint>}
    </section>
  );
}
