/** Turns the line of text that a card has left behind into a card again, as after a reload or a restart. */

import { render } from 'preact';
import type { JobRef } from '../model';
import type { Handlers } from '../views/actions';
import type { Api } from './api';
import { ServedCard } from './served';

/** A widget that is about to appear hides the line, which then is never in sight again. */
const WIDGET_WAIT_MS = 1000;

export function reviveCards(api: Api, handlersOf: (job: JobRef) => Handlers): void {
  class JobLine extends HTMLElement {
    private readonly card = document.createElement('div');
    private readonly watcher = new IntersectionObserver((entries) => {
      if (entries.at(-1)?.isIntersecting) window.setTimeout(() => this.revive(), WIDGET_WAIT_MS);
    });

    connectedCallback(): void {
      this.watcher.observe(this);
    }

    disconnectedCallback(): void {
      this.watcher.disconnect();
      render(null, this.card);
    }

    private async revive(): Promise<void> {
      const job = { name: this.dataset.name ?? '', id: this.dataset.id ?? '' };
      if (this.card.firstChild || !this.offsetWidth) return;
      // Without the job, the line is all there is.
      if (!(await api.job(job).catch(() => null)) || !this.isConnected) return;
      this.card.className = 'jt-root';
      this.card.dataset.lmSuppressShortcuts = 'true';
      // Its styles are for documents, and would restyle the tables and paragraphs of the card.
      this.closest('.jp-RenderedHTMLCommon')?.classList.remove('jp-RenderedHTMLCommon');
      this.replaceChildren(this.card);
      render(<ServedCard api={api} job={job} handlers={handlersOf(job)} />, this.card);
    }
  }
  customElements.define('jupyter-trainer-job', JobLine);
}
