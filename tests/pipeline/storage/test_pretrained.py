"""Hugging Face and PEFT models, in and out, against `from_pretrained`."""

import copy
import json

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

from stagewire.pipeline import Refusal, load_checkpoint
from tests.pipeline.ranks import on_pipeline
from tests.pipeline.storage.test_initial import EXACTLY, on_meta, started

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
TEXT = {**SMALL, "vocab_size": 32, "num_hidden_layers": 2, "pad_token_id": 0}
DECODER = {**TEXT, "num_key_value_heads": 2}
IDS = torch.arange(1, 25).view(4, 6)


def gpt2(layers=2):
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    config = hf.GPT2Config(vocab_size=32, n_embd=16, n_layer=layers, n_head=2, **ends)
    return hf.GPT2LMHeadModel(config)


def llama(kind=hf.LlamaForCausalLM):
    return kind(hf.LlamaConfig(**DECODER))


def bert(kind=hf.BertForMaskedLM, **options):
    return kind(hf.BertConfig(**TEXT | options))


def mixtral():
    return hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=11))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=32, **sizes))


def vit():
    config = hf.ViTConfig(**SMALL, num_hidden_layers=2, image_size=8, patch_size=4)
    return hf.ViTForImageClassification(config)


def inputs(build):
    if build is vit:
        return {"pixel_values": torch.linspace(0, 1, 768).view(4, 3, 8, 8)}
    return {"input_ids": IDS} | ({"decoder_input_ids": IDS} if build is t5 else {})


def logits(pipe, batch):
    return pipe.eval().evaluate(**batch).logits


@pytest.mark.parametrize("build", [gpt2, llama, bert, mixtral, t5, vit])
def test_shards_load_stage_by_stage_and_a_save_opens_with_from_pretrained(tmp_path, build):
    plain, batch = build().eval(), inputs(build)
    plain.save_pretrained(tmp_path / "theirs", max_shard_size="8KB")

    def body(pipe):
        pipe.save(tmp_path / "ours")
        pipe.save(tmp_path / "ours", torch.optim.Adam(pipe.parameters()))
        return pipe.state_dict(), logits(pipe, batch)

    state, output = on_pipeline(on_meta(build), 2, body, weights=tmp_path / "theirs")[0]
    assert list(state) == list(plain.state_dict())
    torch.testing.assert_close(state, plain.state_dict(), **EXACTLY)
    torch.testing.assert_close(output, plain(**batch).logits)

    opened = type(plain).from_pretrained(tmp_path / "ours")
    torch.testing.assert_close(opened.state_dict(), state, **EXACTLY)
    config = json.loads((tmp_path / "ours" / "config.json").read_text())
    assert config == json.loads((tmp_path / "theirs" / "config.json").read_text())
    torch.testing.assert_close(started(on_meta(build), weights=tmp_path / "ours"), state, **EXACTLY)


@pytest.mark.parametrize("build", [gpt2, llama, bert, mixtral, t5, vit])
def test_a_meta_model_starts_from_the_distributions_of_a_real_one(build):
    real, batch = build().eval(), inputs(build)
    state = started(on_meta(build), 1)
    for name, wanted in real.state_dict().items():
        if wanted.unique().numel() == 1:
            assert torch.equal(state[name], wanted), name
        elif wanted.numel() > 200:
            assert 0.75 < state[name].std() / wanted.std() < 1.33, name

    real.load_state_dict(state)
    split = on_pipeline(on_meta(build), 2, lambda pipe: (pipe.state_dict(), logits(pipe, batch)))
    torch.testing.assert_close(split[0][0], state, **EXACTLY)
    torch.testing.assert_close(split[0][1], real(**batch).logits)


def test_prefixes_legacy_names_and_heads(tmp_path, caplog):
    old = bert()
    old.save_pretrained(tmp_path)
    state = load_file(path := tmp_path / "model.safetensors")
    state = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma"): v * 2 for name, v in state.items()
    }
    save_file(state | {"bert.embeddings.position_ids": torch.arange(4)}, path)
    wanted = {name: value * 2 for name, value in old.bert.state_dict().items()}

    new = started(on_meta(bert, hf.BertForSequenceClassification), weights=tmp_path)
    torch.testing.assert_close({name: new[f"bert.{name}"] for name in wanted}, wanted)
    assert "lacks bert.pooler.dense.weight, bert.pooler.dense.bias, classifier." in caplog.text
    assert "no place for cls.predictions" in caplog.text
    assert "position_ids" not in caplog.text

    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.backbone = nn.Linear(16, 2), bert(hf.BertModel)

        def forward(self, ids):
            return self.head(self.backbone(ids).pooler_output)

    new = started(on_meta(Wrapper), weights=tmp_path)
    torch.testing.assert_close({name: new[f"backbone.{name}"] for name in wanted}, wanted)

    (old := gpt2()).transformer.save_pretrained(tmp_path)
    torch.testing.assert_close(started(on_meta(gpt2), weights=tmp_path), old.state_dict())


def test_another_depth_or_a_lost_expert_is_refused(tmp_path):
    gpt2(3).transformer.save_pretrained(tmp_path)
    with pytest.raises(Refusal, match=r"the model has no h\.2\.attn"):
        started(on_meta(gpt2, 2), weights=tmp_path)
    bert(num_hidden_layers=1).save_pretrained(tmp_path)
    with pytest.raises(Refusal, match=r"it lacks encoder\.layer\.1\."):
        started(on_meta(bert, hf.BertModel), weights=tmp_path)
    mixtral().save_pretrained(tmp_path)
    state = load_file(path := tmp_path / "model.safetensors")
    save_file({name: v for name, v in state.items() if "experts.3.w1" not in name}, path)
    with pytest.raises(Refusal, match=r"cannot make model\.layers\.0\.mlp\.experts\.gate_up_proj"):
        started(on_meta(mixtral), weights=tmp_path)


def test_a_save_never_hides_behind_older_weights(tmp_path):
    gpt2().save_pretrained(tmp_path)
    with pytest.raises(Refusal, match=r"already holds a model\.safetensors"):
        on_pipeline(gpt2(), 2, lambda pipe: pipe.save(tmp_path))


def adapted(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], **options))


def test_lora_over_a_meta_model_starts_as_the_base_and_leaves_as_an_adapter(tmp_path):
    base = llama().eval()
    base.save_pretrained(tmp_path / "base")

    def body(pipe):
        before = logits(pipe, {"input_ids": IDS})
        optimizer = torch.optim.Adam(pipe.parameters(), lr=0.1)
        pipe.step(input_ids=IDS, labels=IDS)
        optimizer.step()
        pipe.save(tmp_path / "run", optimizer)
        return before, logits(pipe, {"input_ids": IDS}), pipe.state_dict()

    model = adapted(on_meta(llama), task_type="CAUSAL_LM", modules_to_save=["lm_head"])
    before, after, state = on_pipeline(model, 2, body, weights=tmp_path / "base")[0]
    torch.testing.assert_close(before, base(IDS).logits)
    assert not torch.allclose(before, after)

    opened = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "run")
    torch.testing.assert_close(opened(IDS).logits, after)
    plain = adapted(llama(), modules_to_save=["lm_head"]).eval()
    load_checkpoint(tmp_path / "run", plain)
    torch.testing.assert_close(plain(IDS).logits, after)
    torch.testing.assert_close(started(model, 3, weights=tmp_path / "run"), state, **EXACTLY)


def test_a_new_head_under_peft_equals_its_original_and_dora_is_refused(tmp_path):
    llama().save_pretrained(tmp_path)
    model = adapted(on_meta(llama, hf.LlamaForSequenceClassification), task_type="SEQ_CLS")
    state = started(model, weights=tmp_path)
    head = state["base_model.model.score.modules_to_save.default.weight"]
    assert head.any()
    assert torch.equal(head, state["base_model.model.score.original_module.weight"])
    with pytest.raises(Refusal, match=r"nothing gives a value to .*lora_magnitude_vector"):
        started(adapted(on_meta(llama), use_dora=True), weights=tmp_path)
