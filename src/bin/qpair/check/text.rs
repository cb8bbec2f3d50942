//! The report for people.

use std::fmt;

use super::report::{Audit, Grade, Outcome, Reply, Report, Subject, Traffic, Transition};
use super::steps::STEPS;
use crate::table::{self, row};

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.host)?;
        let Some(Subject { name, identity, port, gid }) = &self.device else { return Ok(()) };
        writeln!(f, "{name}: {identity}\n{port}")?;
        writeln!(f, "GID {}: {}, {}", gid.index, gid.gid, gid.gid_type)?;
        write_transitions(f, &self.transitions)?;
        write_audit(f, &self.audit)?;
        write_replies(f, "Flush behaviour", &self.flush)?;
        write_replies(f, "Protection", &self.protection)?;
        if !self.direct.is_empty() {
            write_replies(f, "The direct back end (mlx5)", &self.direct)?;
        }
        writeln!(f)?;
        if let Some(backend) = self.backend.as_ref().filter(|_| !self.direct.is_empty()) {
            writeln!(f, "The other trials used the back end {backend}.")?;
        }
        if !self.not_tried.is_empty() {
            let transports: String = self.not_tried.join(" and ");
            writeln!(f, "Not tried: {transports}, for which the device made no queue pair.")?;
        }
        writeln!(f, "Verdict: {}.", self.verdict)
    }
}

fn write_transitions(f: &mut fmt::Formatter<'_>, all: &[Transition]) -> fmt::Result {
    let mut notes = Notes::default();
    let mut rows: Vec<Vec<String>> = vec![row!["Transitions"]];
    rows.extend(STEPS.iter().map(|(from, to)| row![format!("  {from}→{to}")]));
    let columns: Vec<&[Transition]> = all.chunks(STEPS.len()).collect();
    rows[0].extend(columns.iter().map(|column| column[0].transport.clone()));
    for (index, row) in rows[1..].iter_mut().enumerate() {
        for step in columns.iter().filter_map(|column| column.get(index)) {
            let traffic: String = match (step.outcome, step.traffic) {
                (Outcome::Confirmed, Traffic::Failed | Traffic::NotTried) => {
                    format!(", traffic {}", step.traffic)
                }
                _ => String::new(),
            };
            row.push(format!("{}{traffic}{}", step.outcome, notes.mark(&step.detail)));
        }
    }
    notes.write_under(f, &rows)
}

fn write_audit(f: &mut fmt::Formatter<'_>, all: &[Audit]) -> fmt::Result {
    let mut notes = Notes::default();
    let mut rows: Vec<Vec<String>> =
        vec![row!["Attributes in RTS", "verdict", "asked", "reported"]];
    for Audit { transport, grade, attributes, detail } in all {
        if detail.is_some() {
            rows.push(row![format!("  {transport}"), format!("{grade}{}", notes.mark(detail))]);
        }
        for it in attributes {
            let reported: &str = it.reported.as_deref().unwrap_or("-");
            rows.push(row![format!("  {transport} {}", it.name), it.verdict, it.asked, reported]);
        }
    }
    notes.write_under(f, &rows)
}

fn write_replies(f: &mut fmt::Formatter<'_>, title: &str, all: &[Reply]) -> fmt::Result {
    let mut notes = Notes::default();
    let mut rows: Vec<Vec<String>> = vec![row![title]];
    for Reply { transport, question, answer, grade, detail } in all {
        let found: String = match (answer, grade) {
            (Some(answer), Grade::Ok) => answer.to_string(),
            (Some(answer), _) => format!("{answer} ({grade})"),
            (None, _) => grade.to_string(),
        };
        rows.push(row![format!("  {transport} {question}"), found + &notes.mark(detail)]);
    }
    notes.write_under(f, &rows)
}

/// A table's footnotes. Equal details share one.
#[derive(Default)]
struct Notes<'r>(Vec<&'r str>);

impl<'r> Notes<'r> {
    fn mark(&mut self, detail: &'r Option<String>) -> String {
        let Some(detail) = detail else { return String::new() };
        let index: usize = self.0.iter().position(|known| known == detail).unwrap_or_else(|| {
            self.0.push(detail);
            self.0.len() - 1
        });
        format!(" [{}]", index + 1)
    }

    fn write_under(&self, f: &mut fmt::Formatter<'_>, rows: &[Vec<String>]) -> fmt::Result {
        writeln!(f)?;
        table::write(f, 0, rows)?;
        self.0.iter().zip(1..).try_for_each(|(note, number)| writeln!(f, "  [{number}] {note}"))
    }
}
