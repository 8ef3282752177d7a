"""A sample of the corpus of real modules. check_corpus.py takes all of it."""

import pytest
from check_corpus import CORPUS, check_narrowing, check_pipeline, check_values

pytestmark = pytest.mark.skipif(not CORPUS.is_dir(), reason=f"there is no corpus at {CORPUS}")


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("exports/searchless_chess_9m.mlir.bc", "stable"),
        ("hlo/mha_block_1x12x128x64_bf16.hlo", "stable"),
        ("hlo/layer_norm_1x4096x768_bf16.hlo", "stable"),
        ("hlo/dlrm_keras_jax_f32_train_step.hlo", "refused"),
    ],
)
def test_the_pipeline_verifies_and_is_stable(name, outcome):
    assert outcome in check_pipeline(CORPUS / name, ["cpu-bf16"])


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("conv_general_dilated_float32_2_3_9_10_float32_3_3_4_5", "changed"),
        ("scatter_add_bfloat16_5_6_7_bfloat16_2_7", "changed"),
        ("reduce_sum_float32_2_3", "same bits"),
    ],
)
def test_programs_give_their_expected_values(name, outcome):
    assert outcome in check_values(CORPUS / "stablehlo-testdata" / f"{name}.mlir", ["cpu", "gpu"])


@pytest.mark.parametrize(
    "name",
    [
        "exports/jax_resnet_50.mlir",
        "exports/pt_bert.mlir.bc",
        "exports/searchless_chess_9m.mlir",
        "hlo/resnet50_keras_jax_f32.hlo",
    ],
)
def test_nearly_all_flops_of_a_model_are_narrowed(name):
    assert "narrowed in 1 forms" in check_narrowing(CORPUS / name, formats=[])
