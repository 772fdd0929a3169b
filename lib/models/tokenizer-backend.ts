/** @internal The part of `@huggingface/tokenizers` that is used. */
export interface Backend {
  normalizer: ((text: string) => string) | null;
  pre_tokenizer: ((text: string, options: object) => string[]) | null;
  encode(text: string, options: object): { ids: number[]; token_type_ids: number[] };
  decode(ids: number[], options: object): string;
  token_to_id(token: string): number | undefined;
  id_to_token(id: number): string | undefined;
  get_added_tokens_decoder(): Map<
    number,
    { content: string; special: boolean; normalized: boolean }
  >;
}
