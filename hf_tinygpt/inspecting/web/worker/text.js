// Text to tokens and back, through Hugging Face's tokenizer, by the rules that `generate` and `chat` follow.

const INCOMPLETE = "\ufffd"; // what part of a character decodes to
const BREAK = "\0"; // marks where the tokenizer must not join characters

class Text {
  constructor({ Tokenizer }, jinja, { rules, names, special, chat, isWords }) {
    const config = { clean_up_tokenization_spaces: false, unk_token: rules.model.unk_token };
    const ordinary = rules.added_tokens.filter((token) => !token.special);
    this.tokenizer = new Tokenizer(rules, config);
    this.plain = new Tokenizer({ ...rules, added_tokens: ordinary }, config); // to it, <|endoftext|> is just text
    this.added = new Set(rules.added_tokens.map((token) => token.content));
    this.unknown = this.tokenizer.token_to_id(config.unk_token);
    this.special = new Set(special);
    Object.assign(this, { names, chat, isWords, template: chat && new jinja.Template(chat.template) });
  }

  /** The tokens of a text, as the vocabulary spells them. */
  spell(text) {
    return this.plain.tokenize(text);
  }

  idOf(spelling) {
    return this.tokenizer.token_to_id(spelling) ?? this.unknown;
  }

  encode(text) {
    return this.plain.tokenize(text, { add_special_tokens: true }).map((spelling) => this.idOf(spelling));
  }

  decode(ids) {
    const kept = ids.filter((id) => !this.special.has(id) && this.tokenizer.id_to_token(id) !== undefined);
    return kept.length ? this.tokenizer.decode(kept) : "";
  }

  /** Refuse text that the tokenizer has no tokens for, and name what is to blame. */
  check(text) {
    const essence = (part) => part.normalize("NFC").replace(/[\s\x85]/g, "");
    const isLost = (part) => {
      const ids = this.spell(part).map((spelling) => this.idOf(spelling));
      return ids.includes(undefined) || essence(this.decode(ids)) !== essence(part);
    };
    if (!isLost(text)) return;
    const parts = this.tokenizer.tokenizer.model.type === "WordLevel" ? text.split(/\s+/) : [...text];
    const lost = [...new Set(parts)]
      .filter(isLost)
      .slice(0, 20)
      .map((part) => JSON.stringify(part));
    throw new Error(`This model has no token for ${lost.join(" ") || "part of this text"}. Change the text.`);
  }

  /** The same for a message. A word tokenizer may never have seen its role's heading either. */
  checkMessage({ role, content }) {
    this.check(this.isWords ? `${role[0].toUpperCase()}${role.slice(1)}: ${content}` : content);
  }

  /**
   * A function that takes ids in turn, and gives each as a token for the views. A character of several tokens goes
   * with the last of them, as in `TextEmitter`.
   */
  reader() {
    let [context, pending] = [[], []]; // how a token decodes can depend on those before it
    return (id) => {
      const token = { id, name: this.names[id], special: this.special.has(id), text: "" };
      pending.push(id);
      const [before, after] = [this.decode(context), this.decode([...context, ...pending])];
      const text = after.startsWith(before) ? after.slice(before.length) : this.decode(pending);
      if (!text || text.endsWith(INCOMPLETE) || token.special) return token;
      [context, pending] = [pending, []];
      return { ...token, text };
    };
  }

  tokens(ids) {
    return ids.map(this.reader());
  }

  /** What the model continues to answer the last message: `ChatFormat.prompt_ids`. */
  chatIds(messages) {
    const markers = [...this.special].map((id) => this.names[id]);
    const unmarked = (content) =>
      markers.reduce((text, each) => text.split(each).join(each[0] + BREAK + each.slice(1)), content);
    const text = this.template.render({
      ...this.chat.variables,
      messages: messages.map(({ role, content }) => ({ role, content: unmarked(content) })),
      add_generation_prompt: true,
    });
    return text.split(BREAK).flatMap((part) => this.tokenizer.encode(part, { add_special_tokens: false }).ids);
  }
}
