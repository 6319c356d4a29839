/** The kernel of the notebook or console that is in front, or that was last. */

import type { JupyterFrontEnd } from '@jupyterlab/application';
import type { ISessionContext } from '@jupyterlab/apputils';
import type { KernelMessage } from '@jupyterlab/services';
import type { JobRef } from '../model';

export class Kernels {
  private latest?: ISessionContext;
  private readonly guarded = new WeakSet<ISessionContext>();

  constructor(shell: JupyterFrontEnd.IShell) {
    shell.currentChanged?.connect((_, { newValue }) => {
      const context = (newValue as { sessionContext?: ISessionContext } | null)?.sessionContext;
      if (!context) return;
      this.latest = context;
      this.guard(context);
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

  /** A job's prompt may be withdrawn unanswered, after which JupyterLab would refuse to run any cell. */
  private guard(context: ISessionContext): void {
    if (this.guarded.has(context)) return;
    this.guarded.add(context);
    context.iopubMessage.connect((_, { header, parent_header, content }) => {
      const isIdle = header.msg_type === 'status' && 'execution_state' in content && content.execution_state === 'idle';
      if (isIdle && parent_header.msg_type === 'execute_request' && context.pendingInput)
        context.session?.kernel?.removeInputGuard();
    });
  }
}
