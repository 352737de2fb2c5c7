#![no_main]

use bytes::Bytes;
use record::{Record, Run, RunBuilder};

// The module is private to the data plane, and needs only these two types of it.
#[allow(dead_code)]
#[path = "../../dataplane/src/store/record.rs"]
mod record;
type Millis = i64;
type Seq = u64;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let run = Run { first: 1, data: Bytes::copy_from_slice(input) };
    let thinned = run.retain([2, 4].into_iter());
    for seq in 0..8 {
        run.clone().excerpt(&(seq..8)).open(seq, None);
        Record::decode(seq, &run.record(seq));
    }
    for seq in [2, 4].into_iter().filter(|seq| !run.record(*seq).is_empty()) {
        assert_eq!(thinned.record(seq), run.record(seq));
    }

    // With a true checksum, so that the decoder behind it is reached.
    let mut sealed = input.to_vec();
    record::seal(&mut sealed, 0, 1);
    if let Some(read) = Record::decode(1, &sealed.into()) {
        let mut run = RunBuilder::with_capacity(1, 0);
        run.push(read.received, &read.source, &read.message);
        assert_eq!(Record::decode(1, &run.finish().record(1)), Some(read));
    }
});
