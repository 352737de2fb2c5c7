/* Keeps the code of each optional part together, with the generic code made for its types, which
   version 0 symbols name. Linux maps a program in runs of 64 KiB or more, so a part that is scattered
   among the rest is resident even in a process that never runs it. The first match places a function. */
SECTIONS {
  .text.optional : {
    /* Not optional, though their names may mention a part that is */
    *(.text.*clap_builder* .text.*RawVecInner* .text.*5hyper5proto* .text.*axum7routing*)
    /* Replicas */
    *(.text.*jetstream* .text.*async_nats* .text.*nkeys* .text.*dalek* .text.*data_encoding*)
    *(.text.*regex_* .text.*aho_corasick*)
    /* Transports */
    *(.text.*mqtt*)
    *(.text.*6plugin* .text.*minicbor*)
    *(.text.*webhook* .text.*reqwest* .text.*hyper_util*6client* .text.*_3url* .text.*idna* .text.*icu_*)
    /* Commands and reports */
    *(.text.*6import* .text.*comfy_table* .text.*indicatif* .text.*clap_complete* .text.*turnout_workload*)
    *(.text.*utoipa* .text.*schemars* .text.*annotate_snippets* .text.*gimli* .text.*addr2line*)
    *(.text.*turnout*5admin* .text.*7explain* )
    /* What a switch runs and a sidecar does not */
    *(.text.*turnout7cluster* .text.*turnout_model*9Serialize*)
    *(.text.*_3cel* .text.*9condition*)
    *(.text.*serde_saphyr* .text.*granit_parser* .text.*turnout_model4load*)
    *(.text.*serde_path_to_error* .text.*serde_ignored* .text.*k8s_openapi* .text.*11Deserialize*)
    *(.text.*turnout5serve* .text.*turnout10transports* .text.*rustls6server* )
    *(.text.*turnout4edri* .text.*turnout6engine4core* .text.*turnout5store* .text.*rusqlite* .text.*rangemap*)
  }
} INSERT AFTER .text;
