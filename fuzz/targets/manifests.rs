#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    match turnout_model::load(&[("input".to_owned(), input.to_vec())]) {
        Ok(resources) => drop(turnout_model::compile(&resources, None)),
        Err(errors) => assert!(errors.iter().all(|error| !error.to_string().contains(char::is_control))),
    }
});
