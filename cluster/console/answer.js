// One streamed answer, with its timings and its prompt coloured by where the KV came from.

import { stream } from "./api.js";
import { chip, count, duration, element, figure, meter, percent, plural, styled, sum } from "./dom.js";

const KINDS = ["cached", "anchor", "computed"];

export class Answer {
  firstTokenMs;
  totalMs;
  /** The stream's last chunk. */
  ending;
  #figures = styled("div", "figures");
  #output = styled("div", "output");
  #details = styled("div", "stack");

  constructor(title, note) {
    const heading = styled("div", "row", element("h2", {}, title), styled("span", "mono muted", note));
    this.card = styled("article", "card stack answer", heading, this.#figures, this.#output, this.#details);
    this.#showFigures();
  }

  get text() {
    return this.#output.textContent;
  }

  async run(path, request, signal) {
    const start = performance.now();
    this.card.ariaBusy = "true";
    try {
      for await (const chunk of stream(path, { ...request, return_prompt_pieces: true }, signal)) {
        const elapsed = performance.now() - start;
        this.firstTokenMs ??= elapsed;
        for (const choice of chunk.choices) this.#output.append(choice.text ?? choice.delta?.content ?? "");
        if (chunk.affix) [this.ending, this.totalMs] = [chunk, elapsed];
        this.#showFigures();
      }
      this.#showPrompt();
    } finally {
      this.card.ariaBusy = "false";
    }
  }

  #showFigures() {
    const time = (ms) => (ms === undefined ? "–" : duration(ms));
    const usage = this.ending?.usage;
    this.#figures.replaceChildren(
      figure("First token", time(this.firstTokenMs)),
      figure(usage ? `All ${plural(usage.completion_tokens, "token")}` : "All tokens", time(this.totalMs)),
      figure("Prompt cached", percent(usage?.prompt_tokens_details.cached_tokens, usage?.prompt_tokens)),
    );
  }

  #showPrompt() {
    const { prompt_pieces: pieces, spans } = this.ending.affix;
    const tokens = KINDS.map((kind) => [kind, sum(pieces, (piece) => (piece.kind === kind ? piece.tokens : 0))]);
    const caption = tokens.map(([kind, amount]) => `${count(amount)} ${kind}`).join(" · ");
    const sources = [...Map.groupBy(spans, (span) => span.source)].map(([source, group]) =>
      chip(source, `${plural(group.length, "span")} ${source === "computed" ? "computed" : `from ${source}`}`),
    );
    const marks = pieces.map(({ kind, text, tokens }) =>
      element("mark", { className: kind, title: `${plural(tokens, "token")}, ${kind}` }, text),
    );
    this.#details.replaceChildren(
      meter(Object.fromEntries(tokens), this.ending.usage.prompt_tokens, styled("div", "row", caption, styled("div", "chips", sources))),
      styled("div", "prompt", marks),
    );
  }
}
