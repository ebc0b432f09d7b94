// One streamed answer, with its timings and its prompt coloured by where the KV came from.

import { stream } from "./api.js";
import { announce, element, styled } from "./dom.js";
import { count, duration, percent, plural, shortId, sum } from "./format.js";
import { chip, chips, figure, meter, tagChip } from "./widgets.js";

const KINDS = { cached: "cached", anchor: "anchor", reused: "reused anchor", computed: "computed" };

const kindOf = ({ kind, anchor }) => (anchor && kind === "cached" ? "reused" : kind);

/** An image is hundreds of one placeholder. */
const abridged = (text) =>
  text.replace(/(<[\w|]+>)\1{15,}/g, (run, token) => `${token}×${run.length / token.length}`);

/** A line on where some of a prompt's KV came from. */
function provenance({ tokens, discovered, id, collection, name, range }) {
  const part = range ? `, characters ${count(range[0])} to ${count(range[1])}` : "";
  const place = discovered ? `the earlier request ${id}` : `${collection}/${name}${part}`;
  return styled("div", "origin muted clip", `${plural(tokens, "token")} from ${place}`);
}

export class Answer {
  firstTokenMs;
  totalMs;
  /** The stream's last chunk. */
  ending;
  #figures = styled("div", "figures");
  #output = styled("div", "output");
  #cutOff = element("p", { className: "notice", hidden: true });
  #details = styled("div", "stack");

  constructor(title, note) {
    const heading = styled("div", "row", element("h2", {}, title), styled("span", "mono muted clip", note));
    const parts = [heading, this.#figures, this.#output, this.#cutOff, this.#details];
    this.card = styled("article", "card stack answer", parts);
    this.#showFigures();
  }

  get text() {
    return this.#output.textContent;
  }

  /** How many of the spans' tokens were of that kind. */
  spanTokens(kind) {
    return sum(this.ending.affix.prompt_pieces, (piece) =>
      piece.span && piece.kind === kind ? piece.tokens : 0,
    );
  }

  async run(path, request, signal) {
    const start = performance.now();
    this.card.ariaBusy = "true";
    try {
      for await (const chunk of stream(path, { ...request, return_prompt_pieces: true }, signal)) {
        const elapsed = performance.now() - start;
        this.firstTokenMs ??= elapsed;
        for (const choice of chunk.choices) this.#add(choice, request.max_tokens);
        if (chunk.affix) [this.ending, this.totalMs] = [chunk, elapsed];
        this.#showFigures();
      }
      this.#showPrompt();
    } finally {
      this.card.ariaBusy = "false";
    }
  }

  #add(choice, maxTokens) {
    this.#output.append(choice.text ?? choice.delta?.content ?? "");
    if (choice.finish_reason === "length")
      announce(this.#cutOff, `Cut off at ${plural(maxTokens, "token")}. Raise Max tokens for more.`);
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
    const { prompt_pieces: pieces, spans, replica } = this.ending.affix;
    const tokens = Object.keys(KINDS)
      .map((kind) => [kind, sum(pieces, (piece) => (kindOf(piece) === kind ? piece.tokens : 0))])
      .filter(([, amount]) => amount);
    const caption = tokens.map(([kind, amount]) => `${count(amount)} ${KINDS[kind]}`).join(" · ");
    const origin = (source) => (source === "computed" ? source : `from ${source}`);
    const sources = [...Map.groupBy(spans, (span) => span.source)].map(([source, group]) =>
      chip(source, `${plural(group.length, "span")} ${origin(source)}`),
    );
    const marks = pieces.map((piece) => {
      const title = `${plural(piece.tokens, "token")}, ${KINDS[kindOf(piece)]}`;
      return element("mark", { className: kindOf(piece), title }, abridged(piece.text));
    });
    const legend = styled("div", "row", caption, chips([...sources, tagChip(`replica ${shortId(replica)}`)]));
    this.#details.replaceChildren(
      meter(Object.fromEntries(tokens), this.ending.usage.prompt_tokens, legend),
      styled("div", "prompt", marks),
      ...spans.filter((span) => span.discovered || span.name).map(provenance),
    );
  }
}

/** What two finished answers show. `plain` is null if there was no comparison. */
export function verdict(reused, plain) {
  if (reused.spanTokens("computed")) {
    const which = reused.spanTokens("cached") ? "some of its spans" : "its spans";
    return `This run encoded ${which}. Run again to see them reused, in any order and with any question.`;
  }
  if (!plain) return "Done.";
  const ratio = plain.firstTokenMs / reused.firstTokenMs;
  const change = ratio >= 1 ? `${ratio.toFixed(1)}× sooner` : `${(1 / ratio).toFixed(1)}× later`;
  const answers = reused.text === plain.text ? "The answers are the same." : "The answers differ.";
  const allAnchors = reused.spanTokens("anchor") > 0 && !reused.spanTokens("cached");
  return [
    "With reuse, the first token came ",
    element("strong", {}, change),
    `. ${answers}`,
    allAnchors && " Every span token was an anchor, so nothing was reused.",
  ];
}
