//! Holds the library's modules to their layers, by reading the paths in their source.

use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// Lowest first. A module may use those before it.
const LAYERS: &str = "sys kinds error wait values backend device memory queue post cq srq qp connect peer_qp interop service";

/// It is written as a user would write it: on what `lib.rs` exports, and without `unsafe`.
const ON_THE_PUBLIC_API: &str = "service";

/// The layers that speak C's language of requests and completions.
const BELOW_THE_SEAM: [&str; 2] = ["sys", "backend"];

/// Raw queue pairs pass that language through, and `Status` takes its codes from it.
const MAY_SPEAK_C: [&str; 5] =
    ["qp/raw", "qp/queues/work_queues", "cq/raw", "memory/raw", "kinds/status"];

fn is_c_request_or_completion(name: &str) -> bool {
    let types = ["ibv_send_wr", "ibv_recv_wr", "ibv_sge", "ibv_wc", "ibv_wr_", "ibv_mw_bind_info"];
    let constants = ["IBV_WR_", "IBV_WC_", "IBV_SEND_"];
    types.iter().chain(&constants).any(|start| name.starts_with(start))
}

fn height(module: &str) -> Option<usize> {
    LAYERS.split(' ').position(|layer| layer == module)
}

/// What one file does that its layer may not. `module` is its path below the crate's root.
fn faults(module: &[&str], source: &str) -> Vec<String> {
    let mut found = Found::default();
    found.scan(source.parse().unwrap(), module.len());
    let layer = module[0];
    let Some(own_height) = height(layer) else {
        return vec![format!("`{layer}` is no layer: add it to LAYERS")];
    };
    let judge = |name: &String| match height(name) {
        _ if name == layer => None,
        Some(_) if layer == ON_THE_PUBLIC_API => Some(format!("uses the private `crate::{name}`")),
        None if layer == ON_THE_PUBLIC_API => None,
        Some(other) if other < own_height => None,
        Some(_) => Some(format!("uses `crate::{name}`, which is a higher layer")),
        None => Some(format!("uses `crate::{name}` through lib.rs")),
    };
    let mut faults: Vec<String> = found.from_root.iter().filter_map(judge).collect();
    if layer == ON_THE_PUBLIC_API && found.has_unsafe {
        faults.push("has `unsafe`".into());
    }
    if !BELOW_THE_SEAM.contains(&layer) && !MAY_SPEAK_C.contains(&&*module.join("/")) {
        faults.extend(found.from_c.iter().map(|name| format!("uses `{name}` above the seam")));
    }
    faults
}

#[derive(Default)]
struct Found {
    /// The first name of each path that starts at the crate's root.
    from_root: Vec<String>,
    from_c: Vec<String>,
    has_unsafe: bool,
}

impl Found {
    /// `depth` is the number of `super`s that lead to the root. Comments and strings are no
    /// names to the lexer, so links in the docs may point anywhere.
    fn scan(&mut self, tokens: TokenStream, depth: usize) {
        let tokens: Vec<TokenTree> = tokens.into_iter().collect();
        let is = |at: usize, text: &str| match tokens.get(at) {
            None | Some(TokenTree::Group(_)) => false,
            Some(token) => token.to_string() == text,
        };
        let steps_on = |at: usize, name: &str| is(at, name) && is(at + 1, ":") && is(at + 2, ":");
        for (at, token) in tokens.iter().enumerate() {
            self.has_unsafe |= is(at, "unsafe");
            if let TokenTree::Ident(name) = token {
                self.from_c
                    .extend(Some(name.to_string()).filter(|it| is_c_request_or_completion(it)));
            }
            if let TokenTree::Group(group) = token {
                let is_module = at >= 2 && is(at - 2, "mod");
                self.scan(group.stream(), depth + usize::from(is_module));
            } else if steps_on(at, "crate") {
                self.note(tokens.get(at + 3));
            } else if (0..depth).all(|step| steps_on(at + 3 * step, "super")) {
                self.note(tokens.get(at + 3 * depth));
            }
        }
    }

    /// Takes what follows `crate::`: a name, or a list of paths in braces.
    fn note(&mut self, token: Option<&TokenTree>) {
        match token {
            Some(TokenTree::Group(list)) if list.delimiter() == Delimiter::Brace => {
                let tokens: Vec<TokenTree> = list.stream().into_iter().collect();
                let paths = tokens.split(|token| token.to_string() == ",");
                paths.for_each(|path| self.note(path.first()));
            }
            other => self.from_root.extend(other.map(TokenTree::to_string)),
        }
    }
}

fn files_under(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

#[test]
fn each_module_uses_only_the_layers_below_it() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut checked, mut all) = (0, Vec::new());
    for file in files_under(&src) {
        let name = file.strip_prefix(&src).unwrap().to_str().unwrap();
        let Some(path) = name.strip_suffix(".rs") else { continue };
        let module: Vec<&str> = path.trim_end_matches("/mod").split('/').collect();
        if !["lib", "bin"].contains(&module[0]) {
            let faults = faults(&module, &fs::read_to_string(&file).unwrap());
            all.extend(faults.iter().map(|fault| format!("src/{name} {fault}")));
            checked += 1;
        }
    }
    assert!(checked > 50, "only {checked} files were found");
    assert!(all.is_empty(), "the layers are: {LAYERS}\n{}", all.join("\n"));
}

#[test]
fn a_breach_is_found_however_it_is_written() {
    for (module, source, fault) in [
        ("cq", "use crate::qp::Qp;", "higher layer"),
        ("cq", "use crate::{error::{Error, Result}, {qp::Qp}};", "higher layer"),
        ("cq/poller", "fn f() { g!(super::super::qp::h()) }", "higher layer"),
        ("cq", "mod tests { use super::super::srq::Srq; }", "higher layer"),
        ("cq", "macro_rules! m { () => { $crate::qp::f() } }", "higher layer"),
        ("cq", "use crate::Error;", "through lib.rs"),
        ("cq", "use super::*;", "through lib.rs"),
        ("service", "use crate::qp::Qp;", "private"),
        ("service", "fn f() { unsafe { g() } }", "unsafe"),
        ("cq/poller", "fn f(wc: &sys::ibv_wc) {}", "above the seam"),
        ("post", "const F: u32 = sys::IBV_SEND_FENCE;", "above the seam"),
        ("other", "", "no layer"),
    ] {
        let found = faults(&module.split('/').collect::<Vec<_>>(), source);
        assert!(found.len() == 1 && found[0].contains(fault), "{source}: {found:?}");
    }
    let lawful =
        "/// [`Qp`](crate::Qp)\npub(crate) use crate::{cq::A, sys}; mod t { use super::*; }";
    assert_eq!(faults(&["cq"], lawful), [""; 0]);
    assert_eq!(faults(&["service"], "use crate::{Qp, cm::Listener, service::A};"), [""; 0]);
}
