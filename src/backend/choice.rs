//! Which back end a program has asked for.

use std::ffi::OsString;
use std::fmt;

use crate::error::{Error, Result};
use crate::values::text::Quoted;

pub(crate) const VARIABLE: &str = "QPAIR_BACKEND";

/// How requests and completions pass between the library and the device.
///
/// [`Device::with_backend`](crate::Device::with_backend) chooses one. For a program that makes no
/// choice, the variable `QPAIR_BACKEND` does, with the value `verbs` or `mlx5`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// Through the provider's calls in rdma-core. It works on every device.
    #[default]
    Verbs,
    /// The library writes and reads the queues of an mlx5 card (ConnectX-4 and later) itself, which
    /// takes about half the time. It needs an x86-64 or aarch64 processor.
    ///
    /// **It has run only on a simulated card.** `qpair check` tries it on yours.
    ///
    /// Its CQs cannot [grow](crate::Cq::grow), and take no [raw](crate::Raw) or adopted queue
    /// pairs. C must not post to, poll, arm or resize anything that was made with it.
    Mlx5,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Verbs => "verbs",
            Self::Mlx5 => "mlx5",
        })
    }
}

#[derive(Clone)]
pub(crate) enum BackendChoice {
    Program(Backend),
    /// The variable's value when the device was opened. It is judged only when it is needed, since
    /// the program may still make a choice of its own.
    Environment(OsString),
}

impl BackendChoice {
    pub fn from_environment() -> Self {
        Self::Environment(std::env::var_os(VARIABLE).unwrap_or_default())
    }

    pub fn get(&self) -> Result<Backend> {
        let text = match self {
            Self::Program(backend) => return Ok(*backend),
            Self::Environment(text) => text.to_string_lossy(),
        };
        match text.trim().to_ascii_lowercase().as_str() {
            "" | "verbs" => Ok(Backend::Verbs),
            "mlx5" => Ok(Backend::Mlx5),
            _ => Err(Error::invalid(format!(
                "{VARIABLE} is {}, which is no back end. Set it to `verbs` or `mlx5`, or unset it",
                Quoted(&text)
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(text: &str) -> Result<Backend> {
        BackendChoice::Environment(text.into()).get()
    }

    #[test]
    fn the_variable_is_read_as_people_write_it() {
        for text in ["mlx5", "MLX5", " mlx5\r\n"] {
            assert_eq!(chosen(text).unwrap(), Backend::Mlx5);
        }
        for text in ["", " ", "Verbs"] {
            assert_eq!(chosen(text).unwrap(), Backend::Verbs);
        }
        for text in ["mlx5_0", "direct", "\"mlx5\""] {
            let refusal = chosen(text).unwrap_err().to_string();
            assert!(refusal.contains(VARIABLE) && refusal.contains("`verbs` or `mlx5`"));
        }
    }
}
