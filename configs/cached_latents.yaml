# Precomputed latents and text embeddings, bucketed and padded with masks as pixels are.
version: 1
fields:  # each a .npy, or a .safetensors with one tensor; "safetensors:NAME" picks one of several
  source: {member: src, kind: latent}  # (C, H, W) or (C, F, H, W)
  target: {member: tgt, kind: latent}
  prompt: {member: emb, kind: array}  # (tokens, features); prompt_mask marks the tokens
token_size: [1, 2, 2]  # the transformer's patch, in latent cells
max_tokens: 36_000
batch_size: 32  # at most
dtype: bfloat16
prompt_dropout: 0.1  # leaves one token of zeros
