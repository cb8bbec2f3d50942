//! Links the system's rdma-core, or with feature `dlopen` arranges to load it at run time. With
//! feature `bindgen` it also generates the bindings.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

const LIB_DIR: &str = "QPAIR_LIB_DIR";

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed={LIB_DIR}");
    match build() {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            println!("cargo::error={message}");
            ExitCode::FAILURE
        }
    }
}

/// One of rdma-core's libraries.
struct Library {
    /// As the linker's `-l` takes it.
    name: &'static str,
    /// Its file in `src/sys/bindings`, and in capitals its static in `dlopen.rs` there.
    module: &'static str,
}

const VERBS: Library = Library { name: "ibverbs", module: "verbs" };
const CM: Library = Library { name: "rdmacm", module: "cm" };

fn build() -> Result<(), String> {
    if env::var("CARGO_CFG_TARGET_OS").as_deref() != Ok("linux") {
        return Err("qpair needs rdma-core, which exists on Linux only".into());
    }
    // musl has no `dlvsym`. Without the version, a provider's function may have another signature.
    if let Some(libc) = env::var("CARGO_CFG_TARGET_ENV").ok().filter(|libc| libc != "gnu") {
        return Err(format!(
            "qpair needs glibc, and this target has {libc:?}. It finds functions of rdma-core's \
             providers by their symbol versions. Build for a target that ends in -linux-gnu"
        ));
    }
    let libraries: &[Library] = if cfg!(feature = "cm") { &[VERBS, CM] } else { &[VERBS] };
    if !cfg!(feature = "dlopen") {
        libraries.iter().try_for_each(|library| link(library.name))?;
    }
    #[cfg(feature = "bindgen")]
    generate::bindings()?;
    if cfg!(feature = "dlopen") {
        libraries.iter().try_for_each(load_at_run_time)?;
    }
    Ok(())
}

fn out_file(name: &str) -> Result<PathBuf, String> {
    Ok(Path::new(&env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?).join(name))
}

/// Writes the library's bindings with a macro call in place of their `extern` block.
fn load_at_run_time(library: &Library) -> Result<(), String> {
    let name = format!("{}.rs", library.module);
    let out = out_file(&name)?;
    let source = if cfg!(feature = "bindgen") {
        out.clone()
    } else {
        println!("cargo::rerun-if-changed=src/sys/bindings/{name}");
        Path::new("src/sys/bindings").join(&name)
    };
    let text = fs::read_to_string(&source).map_err(|e| format!("cannot read {source:?}: {e}"))?;
    let call = format!("dlopen::functions_of! {{ {}", library.module.to_uppercase());
    fs::write(&out, text.replace("unsafe extern \"C\" {", &call))
        .map_err(|e| format!("cannot write {out:?}: {e}"))
}

fn link(library: &str) -> Result<(), String> {
    println!("cargo::rustc-link-lib=dylib={library}");
    let file = format!("lib{library}.so");
    // An empty value is how shells and CI templates say "not set".
    let dir = if let Some(dir) = env::var_os(LIB_DIR).filter(|dir| !dir.is_empty()) {
        chosen_dir(&dir, &file)?
    } else if linker_may_find(&file) {
        return Ok(());
    } else {
        let dir = output_of("pkg-config", &["--variable=libdir", &format!("lib{library}")]);
        dir.filter(|dir| Path::new(dir).join(&file).exists()).ok_or_else(|| {
            format!(
                "{file} was not found. Install lib{library}-dev (Debian, Ubuntu) or \
                 rdma-core-devel (Fedora, RHEL, SUSE), set {LIB_DIR} to the directory that holds \
                 it, or turn on qpair's feature `dlopen` to load it at run time"
            )
        })?
    };
    println!("cargo::rustc-link-search=native={dir}");
    Ok(())
}

/// The value of `QPAIR_LIB_DIR`, if that directory holds `file`.
fn chosen_dir(value: &OsStr, file: &str) -> Result<String, String> {
    let refuse = |why: &str| {
        format!(
            "{file} was not found: {LIB_DIR} is {value:?}, {why}. Set it to the directory that \
             holds {file}, or unset it"
        )
    };
    // Cargo reads our output as lines of UTF-8.
    let dir = value.to_str().ok_or_else(|| refuse("which is not UTF-8"))?;
    if dir.contains(['\n', '\r']) {
        return Err(refuse("which has a line break in it"));
    }
    match fs::metadata(Path::new(dir).join(file)) {
        Ok(_) => Ok(dir.into()),
        // This script runs in qpair's directory, not in the user's.
        Err(_) if Path::new(dir).is_relative() => Err(refuse("which is not an absolute path")),
        Err(_) if Path::new(dir).is_file() => Err(refuse("which is a file")),
        Err(_) if Path::new(dir).try_exists().is_ok_and(|exists| !exists) => {
            Err(refuse("which does not exist"))
        }
        Err(error) => Err(refuse(&format!("and looking there gives: {error}"))),
    }
}

/// True also where the linker cannot be asked, or nothing will be linked.
fn linker_may_find(file: &str) -> bool {
    if env::var_os("DOCS_RS").is_some() || env::var_os("HOST") != env::var_os("TARGET") {
        return true;
    }
    let linker = env::var("RUSTC_LINKER").unwrap_or_else(|_| "cc".into());
    output_of(&linker, &[&format!("-print-file-name={file}")])
        .is_none_or(|path| Path::new(&path).is_absolute())
}

fn output_of(program: &str, args: &[&str]) -> Option<String> {
    let output = Command::new(program).args(args).output().ok()?;
    let text = String::from_utf8(output.stdout).ok()?;
    output.status.success().then(|| text.trim().to_owned())
}

#[cfg(feature = "bindgen")]
mod generate {
    // To bind another function, add its name here and run `scripts/bindings`.
    const VERBS_FUNCTIONS: &str = "ibv_(get_device_list|free_device_list|get_device_name\
        |(open|close|query)_device|query_port|query_pkey|(get|ack)_async_event|(alloc|dealloc)_pd\
        |(reg|dereg)_mr|reg_dmabuf_mr|(create|destroy)_(comp_channel|cq|qp|srq|ah)|get_cq_event\
        |ack_cq_events|(modify|query)_qp|modify_srq|(attach|detach)_mcast|reg_mr_iova2|resize_cq\
        |qp_to_qp_ex|is_fork_initialized|fork_init)|_ibv_query_gid_table";
    const VERBS_TYPES: &str = "ibv_(access_flags|qp_attr_mask|send_flags|wc_flags|gid_type\
        |srq_attr_mask|device_cap_flags|port_attr|qp_init_attr_ex|qp_init_attr_mask\
        |qp_create_send_ops_flags)";
    const CM_FUNCTIONS: &str = "rdma_((create|destroy)_(event_channel|id)|migrate_id|bind_addr\
        |resolve_(addr|route)|listen|connect|accept|reject|establish|disconnect|init_qp_attr\
        |(join|leave)_multicast|(get|ack)_cm_event|set_option)";

    pub fn bindings() -> Result<(), String> {
        let verbs = builder("infiniband/verbs.h")?
            .allowlist_function(VERBS_FUNCTIONS)
            .allowlist_type(VERBS_TYPES)
            .allowlist_var("IBV_LINK_LAYER_.*");
        write(verbs, "verbs.rs")?;
        if cfg!(feature = "cm") {
            let cm = builder("rdma/rdma_cma.h")?
                .allowlist_function(CM_FUNCTIONS)
                .allowlist_var("RDMA_OPTION_.*")
                .blocklist_file(".*/infiniband/verbs.h")
                .blocklist_type("__[bu].*");
            write(cm, "cm.rs")?;
        }
        Ok(())
    }

    fn builder(header: &str) -> Result<bindgen::Builder, String> {
        let oldest_rust = bindgen::RustTarget::stable(85, 0).map_err(|e| e.to_string())?;
        Ok(bindgen::builder()
            .header_contents("wrapper.h", &format!("#include <{header}>"))
            .rust_target(oldest_rust)
            .rust_edition(bindgen::RustEdition::Edition2024)
            // libc knows these for every target, so one file serves all of them.
            .blocklist_type("pthread_.*|__pthread.*|__atomic_wide.*|sockaddr.*|in6?_.*|sa_family_t")
            .ctypes_prefix("libc")
            .use_core()
            .prepend_enum_name(false)
            .derive_debug(false)
            .derive_default(true)
            .parse_callbacks(Box::new(LibcTypes))
            .generate_comments(false)
            .layout_tests(false)
            .merge_extern_blocks(true))
    }

    fn write(builder: bindgen::Builder, name: &str) -> Result<(), String> {
        let bindings = builder.generate().map_err(|e| {
            format!("cannot generate {name}: {e}. Install rdma-core's headers and libclang")
        })?;
        let written = bindings.write_to_file(super::out_file(name)?);
        written.map_err(|e| format!("cannot write {name}: {e}"))
    }

    /// Without this, a union of libc's socket addresses would not be `Copy`.
    #[derive(Debug)]
    struct LibcTypes;

    impl bindgen::callbacks::ParseCallbacks for LibcTypes {
        fn blocklisted_type_implements_trait(
            &self,
            _name: &str,
            derive: bindgen::callbacks::DeriveTrait,
        ) -> Option<bindgen::callbacks::ImplementsTrait> {
            (derive == bindgen::callbacks::DeriveTrait::Copy)
                .then_some(bindgen::callbacks::ImplementsTrait::Yes)
        }
    }
}
