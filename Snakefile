# From each selected model's checkpoint to verified TensorRT engines: `snakemake --cores 4 engines`.


include: "workflow/rules/common.smk"
include: "workflow/rules/currency.smk"
include: "workflow/rules/targets.smk"
include: "workflow/rules/plan.smk"
include: "workflow/rules/export.smk"
include: "workflow/rules/precision.smk"
include: "workflow/rules/engine.smk"
include: "workflow/rules/tune.smk"
include: "workflow/rules/verify.smk"
include: "workflow/rules/report.smk"
include: "workflow/rules/evaluate.smk"
include: "workflow/rules/benchmark.smk"
include: "workflow/rules/bundle.smk"
include: "workflow/rules/handlers.smk"


# It stands here, since Snakemake takes no default target from an included file.
rule engines:
    default_target: True
    input:
        gates=[draft.gate for draft in DRAFTS],
        pages=PAGES,
        overview=missing_overview,
