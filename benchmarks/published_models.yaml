# The shape keys of the models in published_results.yaml, from each one's config.json.
DeepSeek-V3: &deepseek
  {model_type: deepseek_v3, num_hidden_layers: 61, first_k_dense_replace: 3, hidden_size: 7168, vocab_size: 129280,
   intermediate_size: 18432, moe_intermediate_size: 2048, n_routed_experts: 256, n_shared_experts: 1,
   num_experts_per_tok: 8, num_attention_heads: 128, q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128,
   qk_rope_head_dim: 64, v_head_dim: 128, quantization_config: {quant_method: fp8}}
Kimi-K2:
  {<<: *deepseek, first_k_dense_replace: 1, vocab_size: 163840, n_routed_experts: 384, num_attention_heads: 64}
Qwen3-30B-A3B: &qwen
  {model_type: qwen3_moe, num_hidden_layers: 48, hidden_size: 2048, vocab_size: 151936, moe_intermediate_size: 768,
   num_experts: 128, num_experts_per_tok: 8, num_attention_heads: 32, num_key_value_heads: 4, head_dim: 128}
