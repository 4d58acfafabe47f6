rule corpus:
    """Read, clean and split every corpus."""
    input:
        plan.target("corpus"),


rule read_files:
    """Turn a bucket of raw files into text parts."""
    input:
        plan.needs("read_files"),
    output:
        touch(plan.ticket("read_files")),
    log:
        plan.log("read_files"),
    conda:
        "../envs/textkiln.yaml"
    resources:
        **plan.placement(),
    params:
        command=plan.command("read_files.py"),
    message:
        "Reading files: {wildcards.job}"
    shell:
        "exec {params.command:q} {output:q}"


checkpoint gather_corpus:
    """List a corpus's parts and counts in its manifest."""
    input:
        plan.needs("gather_corpus"),
    output:
        touch(plan.ticket("gather_corpus")),
    log:
        plan.log("gather_corpus"),
    localrule: True
    conda:
        "../envs/textkiln.yaml"
    params:
        command=plan.command("gather_corpus.py"),
    message:
        "Gathering corpus: {wildcards.job}"
    shell:
        "exec {params.command:q} {output:q}"
