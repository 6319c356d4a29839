/** The kernel of the notebook or console that is in front, or that was last. */

import type { JupyterFrontEnd } from '@jupyterlab/application';
import type { ISessionContext } from '@jupyterlab/apputils';
import type { Kernel, KernelMessage } from '@jupyterlab/services';
import type { JobRef } from '../model';

export class Kernels {
  private latest?: ISessionContext;
  private readonly guarded = new WeakSet<ISessionContext>();

  constructor(shell: JupyterFrontEnd.IShell) {
    shell.currentChanged?.connect((_, { newValue }) => {
      const context = (newValue as { sessionContext?: ISessionContext } | null)?.sessionContext;
      if (!newValue || !context) return;
      this.latest = context;
      this.guard(context, newValue.node);
    });
  }

  /** The file name of the notebook that `run` and `pull` would use. */
  get notebook(): string | undefined {
    return this.latest?.session?.kernel ? this.latest.name : undefined;
  }

  /** Gives what the code has printed. `button` is the one to press again. */
  async run(code: string, button: string): Promise<string> {
    const kernel = this.latest?.session?.kernel;
    if (!kernel) throw new Error(`Open the notebook that is to have the values, and press ${button} again.`);
    const request = kernel.requestExecute({ code, store_history: false, stop_on_error: false, allow_stdin: false });
    let printed = '';
    request.onIOPub = (message) => {
      if (message.header.msg_type === 'stream') printed += (message as KernelMessage.IStreamMsg).content.text;
    };
    const { content } = await request.done;
    if (content.status === 'error') throw new Error(content.evalue);
    return printed.trim();
  }

  async pull({ name, id }: JobRef): Promise<string> {
    const cards = '__import__("importlib").import_module("jupyter_trainer.frontend.cards")';
    const said = await this.run(`${cards}.pull_for_button(${JSON.stringify(name)}, ${JSON.stringify(id)})`, 'Pull');
    return `In ${this.latest?.name}: ${said}`;
  }

  /** A job's prompt may be withdrawn unanswered. JupyterLab would then keep its box, and refuse to run any cell. */
  private guard(context: ISessionContext, notebook: HTMLElement): void {
    if (this.guarded.has(context)) return;
    this.guarded.add(context);
    let asker: string | undefined;
    const hear = (_: unknown, { msg: { header, parent_header, content } }: Kernel.IAnyMessageArgs) => {
      const isIdle = header.msg_type === 'status' && 'execution_state' in content && content.execution_state === 'idle';
      const cause = 'msg_id' in parent_header ? parent_header.msg_id : undefined;
      if (header.msg_type === 'input_request') {
        asker = cause;
        hidePrompts(notebook);
      } else if (isIdle && asker && cause === asker) {
        hidePrompts(notebook);
        if (context.pendingInput) context.session?.kernel?.removeInputGuard();
      }
    };
    context.session?.anyMessage.connect(hear);
    context.sessionChanged.connect(() => context.session?.anyMessage.connect(hear));
  }
}

function hidePrompts(notebook: HTMLElement): void {
  for (const input of notebook.querySelectorAll<HTMLInputElement>('.jp-Stdin-input')) {
    input.disabled = true;
    input.closest('.jp-OutputArea-child')?.classList.add('lm-mod-hidden');
  }
}
