/** Turns the text that a widget has left behind into its view again, as after a reload, a restart or a failed start. */

import { type ComponentChild, render } from 'preact';
import type { JobRef } from '../model';
import type { Api } from './api';
import type { Commands } from './commands';
import { ServedCard, ServedRuns } from './served';

/** A widget that is about to appear hides the text, which then is never in sight again. */
const WIDGET_WAIT_MS = 1000;

export function reviveWidgets(api: Api, commands: Commands): void {
  define('jupyter-trainer-job', async ({ name = '', id = '' }, isCellUnfinished) => {
    const job = { name, id };
    return (
      (await api.job(job)) && (
        <ServedCard api={api} job={job} handlers={commands.cardHandlersOf(job)} isCellUnfinished={isCellUnfinished} />
      )
    );
  });
  define('jupyter-trainer-runs', async ({ title = '', jobs: listed = '[]' }) => {
    const jobs: JobRef[] = JSON.parse(listed);
    const { runs } = await api.comparison(jobs);
    return runs.length > 0 && <ServedRuns api={api} title={title} jobs={jobs} actions={commands.runsActions} />;
  });
}

/** `viewOf` gives nothing if the server lacks the jobs. The text is then all there is. */
function define(tag: string, viewOf: (data: DOMStringMap, isCellUnfinished: boolean) => Promise<ComponentChild>): void {
  class StandIn extends HTMLElement {
    private readonly box = document.createElement('div');
    private readonly watcher = new IntersectionObserver((entries) => {
      if (entries.at(-1)?.isIntersecting) window.setTimeout(() => this.revive(), WIDGET_WAIT_MS);
    });

    connectedCallback(): void {
      this.watcher.observe(this);
    }

    disconnectedCallback(): void {
      this.watcher.disconnect();
      render(null, this.box);
    }

    private async revive(): Promise<void> {
      if (this.box.firstChild || !this.offsetWidth) return;
      const isRunning = this.closest('.jp-Cell')?.querySelector('.jp-InputPrompt')?.textContent.includes('*');
      const isCellUnfinished = 'isUnfinished' in this.dataset && !isRunning;
      const view = await viewOf(this.dataset, isCellUnfinished).catch(() => null);
      if (!view || !this.isConnected) return;
      this.box.className = 'jt-root';
      this.box.dataset.lmSuppressShortcuts = 'true';
      // Its styles are for documents, and would restyle the tables and paragraphs of the view.
      this.closest('.jp-RenderedHTMLCommon')?.classList.remove('jp-RenderedHTMLCommon');
      // The widget may return when the kernel is idle, but would not know what the cell lacks.
      if (isCellUnfinished)
        this.closest('.jt-stand-in')?.setAttribute('class', 'jt-stays mathjax_ignore tex2jax_ignore');
      this.replaceChildren(this.box);
      render(view, this.box);
    }
  }
  customElements.define(tag, StandIn);
}
