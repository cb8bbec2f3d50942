//! What the build script makes of `QPAIR_LIB_DIR` and of the target.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

static SCRIPT: LazyLock<PathBuf> = LazyLock::new(|| {
    let script = Path::new(env!("CARGO_TARGET_TMPDIR")).join("build-script");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/build.rs");
    let mut rustc = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"));
    assert!(rustc.args(["--edition=2024", source, "-o"]).arg(&script).status().unwrap().success());
    script
});

#[test]
fn a_target_without_glibc_is_refused_by_name() {
    let mut command = Command::new(&*SCRIPT);
    command.env("CARGO_CFG_TARGET_OS", "linux").env("CARGO_CFG_TARGET_ENV", "musl");
    let output = command.output().unwrap();
    assert!(!output.status.success());
    let text = String::from_utf8(output.stdout).unwrap();
    support::assert_mentions(&text, &["cargo::error=qpair needs glibc", "musl", "-linux-gnu"]);
}

#[test]
fn the_library_directory_is_taken_or_quoted_in_the_refusal() {
    let libraries = Path::new(env!("CARGO_TARGET_TMPDIR")).join("my libraries");
    fs::create_dir_all(&libraries).unwrap();
    fs::write(libraries.join("libibverbs.so"), "").unwrap();

    let run = |value: &[u8]| -> (bool, String) {
        let mut command = Command::new(&*SCRIPT);
        command.env("CARGO_CFG_TARGET_OS", "linux").env("QPAIR_LIB_DIR", OsStr::from_bytes(value));
        let output = command.output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(text.lines().all(|line| line.starts_with("cargo::")), "{text}");
        (output.status.success(), text.lines().last().unwrap().into())
    };
    let dir = libraries.to_str().unwrap();
    assert_eq!(run(dir.as_bytes()), (true, format!("cargo::rustc-link-search=native={dir}")));
    assert_eq!(run(b""), (true, "cargo::rustc-link-lib=dylib=ibverbs".into()));

    for (value, expected) in [
        (format!("{dir} ").into_bytes(), r#"libraries ", which does not exist"#),
        (format!("{dir}\u{200b}").into(), r#"libraries\u{200b}", which does not exist"#),
        (format!("{dir}\r\n").into(), r#"libraries\r\n", which has a line break"#),
        (format!("\u{feff}{dir}").into(), r#"is "\u{feff}/"#),
        (format!("\"{dir}\"").into(), r#"libraries\"", which is not an absolute path"#),
        ("~/lib".into(), r#""~/lib", which is not an absolute path"#),
        (format!("{dir}/libibverbs.so").into(), "which is a file"),
        (format!("{dir}/..").into(), "No such file"),
        (b"/\xff".into(), r#""/\xFF", which is not UTF-8"#),
    ] {
        let (built, line) = run(&value);
        assert!(!built && line.starts_with("cargo::error=") && line.contains(expected), "{line}");
    }
}
