import type { Message } from '@lumino/messaging';
import { Widget } from '@lumino/widgets';
import { type ComponentChild, render } from 'preact';

/** A Lumino widget that shows what `draw` gives, anew at each `update`. */
export class Mount extends Widget {
  constructor(private readonly draw: () => ComponentChild) {
    super();
    this.addClass('jt-root');
    this.node.tabIndex = -1;
  }

  protected onAfterAttach(): void {
    this.update();
  }

  protected onAfterShow(): void {
    this.update();
  }

  protected onUpdateRequest(_: Message): void {
    if (this.isVisible) render(this.draw(), this.node);
  }

  dispose(): void {
    render(null, this.node);
    super.dispose();
  }
}
