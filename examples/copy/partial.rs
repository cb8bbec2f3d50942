//! A file that gets its name only once it is whole.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process;

use xxhash_rust::xxh3::Xxh3;

use crate::failure::{Failure, Result};

/// Dropping it removes what was written. A killed process leaves `NAME.PID.partial`.
pub struct Partial {
    file: File,
    path: PathBuf,
    destination: PathBuf,
    len: u64,
    hash: Xxh3,
}

impl Partial {
    pub fn create(destination: &Path) -> Result<Self> {
        // The rename would fail on a directory, and replace a device such as /dev/null.
        if destination.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(Failure::file("replace", destination, "it is not a regular file"));
        }
        let mut path: OsString = destination.into();
        path.push(format!(".{}.partial", process::id()));
        let file: File =
            File::create_new(&path).map_err(|e| Failure::file("create", path.as_ref(), e))?;
        let path: PathBuf = path.into();
        let destination: PathBuf = destination.into();
        Ok(Self { file, path, destination, len: 0, hash: Xxh3::new() })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|e| Failure::file("write", &self.path, e))?;
        self.hash.update(bytes);
        self.len += bytes.len() as u64;
        Ok(())
    }

    pub fn checksum(&self) -> u128 {
        self.hash.digest128()
    }

    pub fn commit(&self, expected: u128) -> Result<()> {
        let found: u128 = self.checksum();
        if found != expected {
            return Err(Failure::Fatal(format!(
                "the checksum is {found:032x}, and the sender's is {expected:032x}"
            )));
        }
        // Without the sync, a power cut could leave the name on a file with holes.
        self.file
            .sync_all()
            .and_then(|()| fs::rename(&self.path, &self.destination))
            .map_err(|e| Failure::file("store", &self.destination, e))
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        // After `commit` nothing has this name.
        let _ = fs::remove_file(&self.path);
    }
}
