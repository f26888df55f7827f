"""Why a key that becomes no flag has no effect. The keys are those of both trainers, and some of their GUIs'."""

from fnmatch import fnmatchcase
from typing import Any

from ...data.sources import schema
from .keys import SAME_THERE

_OFF = "empty, off or at its usual value"
_HOW_IT_RUNS = "about how the other trainer runs, which does not change what is learnt"
_GUI = "a GUI's own field, which the trainer does not read either"
IDLE = (_OFF, _HOW_IT_RUNS, _GUI, SAME_THERE)
"""The reasons that need no thought, and so come last."""

_PATTERNS = {
    "text encoders are not trained": "text_encoder_lr* llm_adapter_lr learning_rate_te* stop_text_encoder_training*",
    "all layers learn at one rate": "self_attn_lr cross_attn_lr mlp_lr mod_lr",
    "the adapter has no dropout": "network_dropout",
    "the adapter's norms are not limited": "scale_weight_norms",
    "the noise is plain Gaussian noise": "noise_offset* multires_noise_* ip_noise_gamma* adaptive_noise_scale "
    "noise_scale_* noise_clip_std",
    "the loss is a plain squared error": "loss_type huber_* min_snr_gamma debiased_estimation_loss v_pred_like_loss "
    "scale_v_pred_loss_like_noise_pred dino_loss_*",
    "timesteps are drawn independently": "num_timestep_buckets",
    "the model's file decides it": "v2 v_parameterization zero_terminal_snr model_prediction_type model_type "
    "model_version edit edit_plus dit_dtype dit_in_channels num_layers override_dit llm_adapter_path scheduler_scale "
    "enable_scaled_pos_embed force_v2_1_time_embedding i2v_mode *nabla_* ideogram4_*",
    "a model with a guidance input trains at 1": "guidance_scale",
    "captions are encoded as ComfyUI encodes prompts": "clip_skip *max_token_length apply_*_attn_mask system_prompt "
    "weighted_captions t5_tokenizer_path *_caption_structure warn_on_caption_issues",
    "--caption-dropout drops the whole caption": "clip_?_dropout_rate t5_dropout_rate",
    "the text encoder keeps the format of its file": "fp8_vl fp8_llm fp8_t5 fp8_text_encoder t5xxl_dtype "
    "text_encoder_dtype",
    "ComfyUI chooses the VAE's format": "vae_dtype no_half_vae",
    "--vae-tile sets the VAE's tiles": "vae_tiling vae_sample_size vae_spatial_tile_sample_min_size",
    "masks that the dataset has always count": "masked_loss",
    "give masks in a dataset config": "conditioning_data_dir",
    "that kind of training is not offered": "controlnet_* dataset_class one_frame f1 latent_window_size "
    "remove_first_image_from_target pos_emb_random_crop_rate",
    "only --comfyui trains two experts": "dit_high_noise",
    "the schedule is one of ours": "lr_scheduler_type lr_scheduler_args lr_decay_steps lr_scheduler_timescale "
    "lr_scheduler_min_lr_ratio",
    "its saved state cannot be read; give its LoRA as --start-from": "resume initial_step initial_epoch "
    "skip_until_initial_step resume_from_huggingface",
    "a run always saves its state": "save_state save_state_on_train_end save_last_n_*_state",
    "give --save-every or --save-every-epochs": "save_n_epoch_ratio",
    "the adapter trains and is saved in fp32; framekiln lora export makes a 16-bit file": "save_precision full_?f16 "
    "full_fp16",
    "framekiln lora export writes such metadata": "metadata_* training_comment",
    "nothing is uploaded": "huggingface_* async_upload save_state_to_huggingface wandb_*",
    "the run's folder holds its log, also for TensorBoard": "logging_dir log_* console_log_*",
    "previews use the model's own sampler, and start at step 0": "sample_sampler sample_at_first sampler_preset "
    "initial_sigma turbo_dit* *unconditional_dit*",
    "all that is held out is validated": "max_validation_steps",
    "framekiln dataset shows the dataset": "debug_dataset",
    SAME_THERE: "lr_scheduler_num_cycles lr_scheduler_power base_weights_multiplier timestep_boundary training_shift "
    "preserve_distribution_shape",
    _HOW_IT_RUNS: "sdpa xformers *flash* *sage_attn mem_eff_attn attn_mode split_attn split_mode use_32bit_attention "
    "cache_latents* cache_text_encoder_outputs* cache_info skip_cache_check *data_loader* *_batch_size lowram highvram "
    "*offload* *block_swap* disable_mmap* disable_numpy_memmap compile_* dynamo_* cuda_* ddp_* deepspeed zero_stage "
    "zero3_* fp16_master_weights_and_gradients fused_backward_pass text_encoder_cpu t5xxl_device vae_chunk_size "
    "vae_cache_cpu vae_disable_cache vae_enable_patch_conv no_vae_load bulk_decode tokenizer_cache_dir save_model_as "
    "use_safetensors save_clip save_t5xxl config_file output_config show_timesteps skip_t2i_visual_dummy "
    "mem_eff_save",
    _GUI: "epoch model_train_type lora_type enable_preview sdxl*",
}
REASONS = {pattern: reason for reason, patterns in _PATTERNS.items() for pattern in patterns.split()}
_USUAL = {
    "loss_type": "l2",
    "huber_schedule": "snr",
    "huber_c": 0.1,
    "huber_scale": 1,
    "multires_noise_discount": 0.3,
    "noise_offset_type": "Original",
    "clip_skip": 1,
    "max_token_length": 75,
    "model_prediction_type": "raw",
    "guidance_scale": 1,
    "token_warmup_min": 1,
}
"""At these values they ask for what is done anyway."""


def reason_for(key: str, value: Any) -> str | None:
    """None for a key that no trainer is known to have."""
    if not value or value == _USUAL.get(key):
        return _OFF
    by_pattern = (reason for pattern, reason in REASONS.items() if fnmatchcase(key, pattern))
    in_dataset = schema.KEYS.get(key)
    return REASONS.get(key) or next(by_pattern, None) or (in_dataset and in_dataset.ignored) or None
