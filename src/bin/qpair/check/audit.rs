//! The attributes of a queue pair in RTS, as the driver reports them.

use qpair::{Device, Finding, Verdict};

use super::report::{Attribute, Match};
use super::rig::Rig;
use super::stop::Tried;
use super::wire::Wire;

pub fn trial<T: Wire>(device: &Device) -> Tried<Vec<Attribute>> {
    let findings: Vec<Finding> = Rig::<T>::new(device)?.ready()?.audit()?;
    Ok(findings.into_iter().map(attribute).collect())
}

fn attribute(finding: Finding) -> Attribute {
    let verdict: Match = match finding.verdict {
        Verdict::Same => Match::Same,
        Verdict::Rounded => Match::Rounded,
        Verdict::Live => Match::Live,
        Verdict::NotReported => Match::NotReported,
        Verdict::Differs => Match::Differs,
        _ => Match::Unknown,
    };
    Attribute { name: finding.attribute, asked: finding.asked, reported: finding.reported, verdict }
}
