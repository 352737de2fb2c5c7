#![no_main]

use bytes::Bytes;
use turnout_wire::plugin::{Frame, PREFIX_BYTES};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok(written) = Frame::decode(&Bytes::copy_from_slice(input)).and_then(|frame| frame.encode()) {
        // As bytes, since a gauge may be NaN.
        assert_eq!(Frame::decode(&written.slice(PREFIX_BYTES..)).unwrap().encode().unwrap(), written);
    }
});
