//! Whatever opens as a remote slice reads back the same, and no part of it leaves its bounds.
#![no_main]

use qpair::RemoteSlice;

libfuzzer_sys::fuzz_target!(|input: (u64, u64, &[u8])| {
    let (start, last, bytes) = input;
    let as_text = String::from_utf8_lossy(bytes).parse::<RemoteSlice>();
    for slice in [RemoteSlice::from_bytes(bytes), as_text].into_iter().flatten() {
        assert_eq!(RemoteSlice::from_bytes(&slice.to_bytes()).ok(), Some(slice));
        assert_eq!(slice.to_string().parse().ok(), Some(slice));
        if let Ok(part) = slice.slice(start..=last) {
            assert!(part.address() >= slice.address());
            assert!(part.address() + part.len() <= slice.address() + slice.len());
        }
    }
});
