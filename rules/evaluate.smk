rule evaluate:
    """Score every export."""
    input:
        plan.target("evaluate"),


rule evaluate_model:
    """Score an export on the validation sample and the test split."""
    input:
        plan.needs("evaluate_model"),
    output:
        touch(plan.ticket("evaluate_model")),
    log:
        plan.log("evaluate_model"),
    conda:
        "../envs/textkiln.yaml"
    threads: plan.local_cores
    resources:
        **plan.allocation("evaluate_model"),
    params:
        command=plan.command("evaluate_model.py"),
    message:
        "Evaluating: {wildcards.job}"
    shell:
        "exec {params.command:q} {output:q}"
