//! The `qpair` program: shows the RDMA devices, and checks that one does what it says.
#![forbid(unsafe_code)]

mod check;
mod devices;
mod host;
mod table;
mod watchdog;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use serde::Serialize;

const COULD_NOT_RUN: u8 = 2;

/// Examines this machine's RDMA devices.
#[derive(Parser)]
#[command(name = "qpair", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object in place of text
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// List devices, ports, limits and GID tables, and what qpair would choose
    Devices,
    /// Try every queue pair transition on a device, with traffic
    #[command(after_help = "Exit status: 0 if the device is honest, 1 if anything was silently \
                            ignored or wrong, 2 if the check could not run.")]
    Check {
        /// The device to check, as NAME, NAME:PORT or a list in the syntax of NCCL_IB_HCA
        /// [default: the one that `qpair devices` marks]
        #[arg(short, long)]
        device: Option<String>,
    },
}

fn main() -> ExitCode {
    let Arguments { command, json } = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => return refuse(&error),
    };
    let (printed, code, error): (io::Result<()>, u8, Option<String>) = match command {
        Command::Devices => {
            let listing: devices::Listing = devices::list();
            (print(&listing, json), listing.exit_code(), listing.error)
        }
        Command::Check { device } => {
            let report: check::Report = check::run(device);
            (print(&report, json), report.verdict.exit_code(), report.error)
        }
    };
    if let Some(error) = error {
        complain(error);
    }
    match printed {
        // A reader that has seen enough, like `head`, changes nothing about the device.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            complain(format_args!("cannot write the output: {error}"));
            COULD_NOT_RUN.into()
        }
        _ => code.into(),
    }
}

/// Clap quotes an argument as it is, so a pasted dash or an invisible character would not show.
fn refuse(error: &clap::Error) -> ExitCode {
    let printed: io::Result<()> = error.print();
    if !error.use_stderr() {
        let is_lost: bool = printed.is_err_and(|error| error.kind() != io::ErrorKind::BrokenPipe);
        return if is_lost { COULD_NOT_RUN.into() } else { ExitCode::SUCCESS };
    }
    for argument in std::env::args_os().skip(1) {
        let text = argument.to_string_lossy();
        if let Some(odd) = text.chars().find(|c| !c.is_ascii_graphic()) {
            complain(format_args!(
                "the argument \"{}\" holds the character U+{:04X}. If it was pasted, type it anew",
                text.escape_default(),
                u32::from(odd)
            ));
        }
    }
    COULD_NOT_RUN.into()
}

fn print(output: &(impl Display + Serialize), json: bool) -> io::Result<()> {
    let text: String =
        if json { serde_json::to_string_pretty(output)? + "\n" } else { output.to_string() };
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    stdout.flush()
}

/// `eprintln!` would panic on a closed pipe.
fn complain(message: impl Display) {
    let _ = writeln!(io::stderr(), "qpair: {message}");
}
