#![no_main]

use turnout_wire::Address;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(address) = text.parse::<Address>() {
        assert_eq!(address.as_str(), text);
        assert_eq!(Address::new(address.protocol(), address.endpoint()), Ok(address));
    }
});
