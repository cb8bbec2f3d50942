//! Whatever opens as an endpoint reads back the same, in both forms.
#![no_main]

use qpair::Endpoint;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let as_text = String::from_utf8_lossy(input).parse::<Endpoint>();
    for endpoint in [Endpoint::from_bytes(input), as_text].into_iter().flatten() {
        assert_eq!(Endpoint::from_bytes(&endpoint.to_bytes()).ok(), Some(endpoint));
        assert_eq!(endpoint.to_string().parse().ok(), Some(endpoint));
    }
});
