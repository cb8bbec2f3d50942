//! Compiles every Rust snippet of every Markdown page outside `src`, whose pages rustdoc tests.
//!
//! A snippet with a `main` stands alone. Any other is the body of an async function that can use
//! `?`, with `qpair::*`, `Duration` and `SocketAddr` in scope. What else it takes for granted goes
//! into a comment right before it, which readers do not see:
//!
//! ```text
//! <!-- hidden
//! let mut cq: Cq = given();
//! -->
//! ```

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

const OPENING: &str = "use qpair::*; use std::{net::SocketAddr, time::Duration}; \
    fn given<T>() -> T { loop {} } \
    async fn snippet() -> std::result::Result<(), Box<dyn std::error::Error>> { let _ = {";
const CLOSING: &str = "}; Ok(()) }";

fn pages_in(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let pages_at = |path: PathBuf| match path.file_name().unwrap().to_str().unwrap() {
        name if name.starts_with('.') || name == "src" => Vec::new(),
        // Cargo marks its target directories with this file.
        _ if path.is_dir() && !path.join("CACHEDIR.TAG").exists() => pages_in(&path),
        name if name.ends_with(".md") => vec![path],
        _ => Vec::new(),
    };
    entries.flat_map(pages_at).collect()
}

/// The source of a module for each snippet. Every line is where the page has it.
fn snippets_in(page: &str) -> Vec<String> {
    let mut snippets = Vec::new();
    let mut lines = page.lines().map(str::trim).enumerate();
    let mut source = Vec::new();
    while let Some((number, line)) = lines.next() {
        let (end, is_rust) = match line.strip_prefix("```") {
            Some(language) => ("```", language == "rs" || language.starts_with("rust")),
            None if line == "<!-- hidden" => ("-->", true),
            None => continue,
        };
        let block: Vec<_> = lines.by_ref().take_while(|&(_, line)| line != end).collect();
        if !is_rust {
            continue;
        }
        source.resize(number + 1, "");
        // The compiler would leave a test out.
        source.extend(block.iter().map(|&(_, line)| if line == "#[test]" { "" } else { line }));
        if end == "```" {
            let code = std::mem::take(&mut source).join("\n");
            let stands_alone = code.contains("fn main(");
            snippets.push(if stands_alone { code } else { format!("{OPENING}{code}\n{CLOSING}") });
        }
    }
    snippets
}

fn cargo(arguments: &[&str], directory: &Path) -> Result<String, String> {
    let output = Command::new(env!("CARGO")).args(arguments).current_dir(directory).output();
    let output = output.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

/// The lines of a manifest for those of qpair's dev-dependencies that `code` uses.
fn dependencies_of(code: &str) -> String {
    let arguments = ["metadata", "--offline", "--no-deps", "--format-version=1"];
    let metadata: Value = serde_json::from_str(&cargo(&arguments, ROOT.as_ref()).unwrap()).unwrap();
    let qpair = metadata["packages"].as_array().unwrap().iter().find(|it| it["name"] == "qpair");
    let line = |dependency: &Value| {
        let name = dependency["name"].as_str().unwrap();
        let place = match &dependency["path"] {
            Value::Null => format!("version = {}", dependency["req"]),
            path => format!("path = {path}"),
        };
        let features = &dependency["features"];
        let defaults = &dependency["uses_default_features"];
        (dependency["kind"] == "dev" && code.contains(&format!("{}::", name.replace('-', "_"))))
            .then(|| {
                format!(
                    "{name} = {{ {place}, features = {features}, default-features = {defaults} }}\n"
                )
            })
    };
    qpair.unwrap()["dependencies"].as_array().unwrap().iter().filter_map(line).collect()
}

/// `pages` are names and texts. The compiler's messages name the page and its line.
fn compile(crate_name: &str, pages: &[(String, String)]) -> Result<usize, String> {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR")).join("snippets");
    let directory = scratch.join(crate_name);
    let _ = fs::remove_dir_all(&directory);
    fs::create_dir_all(&directory).unwrap();
    let mut root = String::from("#![allow(unused)] #![deny(deprecated)]\n");
    let mut all_code = String::new();
    let mut count = 0;
    for (name, page) in pages {
        for code in snippets_in(page) {
            count += 1;
            let file = format!("{count}-{}", name.replace('/', "-"));
            fs::write(directory.join(&file), &code).unwrap();
            root += &format!("#[path = {file:?}] mod snippet_{count};\n");
            all_code += &code;
        }
    }
    let manifest = format!(
        "[package]\nname = \"{crate_name}\"\nedition = \"2024\"\n[lib]\npath = \"lib.rs\"\n\
         [workspace]\n[dependencies]\nqpair.path = {ROOT:?}\n\
         qpair.features = [\"cm\", \"efa\", \"tonic\"]\n{}",
        dependencies_of(&all_code)
    );
    fs::write(directory.join("Cargo.toml"), manifest).unwrap();
    fs::write(directory.join("lib.rs"), root).unwrap();
    fs::copy(Path::new(ROOT).join("Cargo.lock"), directory.join("Cargo.lock")).unwrap();
    cargo(&["check", "--quiet", "--offline", "--target-dir", "../target"], &directory)?;
    Ok(count)
}

#[test]
fn every_snippet_of_the_manual_compiles() {
    let read = |path: PathBuf| {
        let name = path.strip_prefix(ROOT).unwrap().display().to_string();
        (name, fs::read_to_string(path).unwrap())
    };
    let pages: Vec<_> = pages_in(ROOT.as_ref()).into_iter().map(read).collect();
    let count = compile("manual", &pages).unwrap_or_else(|errors| panic!("{errors}"));
    assert!(count >= 10, "only {count} snippets were found");
}

#[test]
fn a_mistake_is_reported_with_its_page_and_line() {
    let page = "Text.\n<!-- hidden\nlet qp: Qp<Init> = given();\n-->\n```rust\nqp.qp_num();\n\
        qp.no_such_method();\n```\n\n- A list.\n  ```rust,no_run\n  #[test]\n  fn test() { qp }\n  ```\n";
    let errors = compile("mistakes", &[("docs/page.md".into(), page.into())]).unwrap_err();
    support::assert_mentions(
        &errors,
        &["docs-page.md:7:", "docs-page.md:13:", "2 previous errors"],
    );
}
