//! Which devices and ports a name stands for, or a list as NCCL and UCX take it.

use crate::error::{Error, ErrorKind, Result};
use crate::values::text::{Quoted, is_noise};

/// The most entries that a list may have, with its ranges written out. UCX reads 128, and NCCL 32.
const MAX_ENTRIES: usize = 1024;

/// Whose rules a list follows. They differ in whether `mlx5_1` also stands for `mlx5_10`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Dialect {
    Nccl,
    Ucx,
    /// The syntax of both. An entry is the start of a name, but never ends within a number.
    Either,
}

#[derive(Debug)]
pub(super) struct DeviceFilter {
    excludes: bool,
    patterns: Vec<PortPattern>,
}

#[derive(Debug)]
struct PortPattern {
    name: String,
    reach: Reach,
    port: Option<u8>,
}

/// Which devices a pattern's name stands for.
#[derive(Clone, Copy, Debug)]
enum Reach {
    Exact,
    Prefix,
    PrefixOfWholeNumbers,
}

impl DeviceFilter {
    pub const ALL: Self = Self { excludes: true, patterns: Vec::new() };

    /// `devices` are the names that exist.
    pub fn parse(text: &str, dialect: Dialect, devices: &[String]) -> Result<Self> {
        let is_device = |name: &str| devices.iter().any(|device| device == name);
        // The kernel allows names that no list could hold.
        if dialect == Dialect::Either && is_device(text) {
            let only = PortPattern { name: text.into(), reach: Reach::Exact, port: None };
            return Ok(Self { excludes: false, patterns: vec![only] });
        }
        let (excludes, list) = strip_mark(text, '^');
        let (is_exact, list) = strip_mark(list, '=');
        if list == "all" && dialect != Dialect::Nccl {
            return Ok(Self { excludes: !excludes, ..Self::ALL });
        }
        let entries = list.split(',').map(clean).filter(|entry| !entry.is_empty());
        let mut patterns = Vec::new();
        for entry in entries.flat_map(written_out) {
            if patterns.len() == MAX_ENTRIES {
                let message = format!("{} has more than {MAX_ENTRIES} entries", Quoted(text));
                return Err(Error::invalid(message));
            }
            let (name, port) = split_entry(&entry, devices)?;
            let reach = match dialect {
                Dialect::Nccl if !is_exact => Reach::Prefix,
                Dialect::Either if !is_exact && !is_device(name) => Reach::PrefixOfWholeNumbers,
                _ => Reach::Exact,
            };
            patterns.push(PortPattern { name: name.into(), reach, port });
        }
        // To NCCL, an empty list matches every device.
        let excludes = excludes != (dialect == Dialect::Nccl && patterns.is_empty());
        Ok(Self { excludes, patterns })
    }

    fn patterns_of<'f>(&'f self, device: &'f str) -> impl Iterator<Item = &'f PortPattern> {
        self.patterns.iter().filter(move |pattern| pattern.covers(device))
    }

    /// False if it takes no port of `device`, however many that has.
    pub fn may_take(&self, device: &str) -> bool {
        if self.excludes {
            self.patterns_of(device).all(|pattern| pattern.port.is_some())
        } else {
            self.patterns_of(device).next().is_some()
        }
    }

    pub fn takes(&self, device: &str, port: u8) -> bool {
        let is_listed = self.patterns_of(device).any(|it| it.port.is_none_or(|own| own == port));
        is_listed != self.excludes
    }

    /// Its ports on a `device` that has `count`. One that is asked for by number is among them even
    /// if the device lacks it, so that the user hears of it.
    pub fn ports(&self, device: &str, count: u8) -> Vec<u8> {
        let is_named = |port| self.patterns_of(device).any(|pattern| pattern.port == Some(port));
        let exists_or_is_named = |&port: &u8| (1..=count).contains(&port) || is_named(port);
        (0..=u8::MAX).filter(exists_or_is_named).filter(|&port| self.takes(device, port)).collect()
    }

    /// The names that it asks for. `None` if it lists what to leave out.
    pub fn wanted(&self) -> Option<Vec<&str>> {
        let mut names: Vec<&str> = self.patterns.iter().map(|pattern| &*pattern.name).collect();
        names.dedup();
        (!self.excludes).then_some(names)
    }
}

impl PortPattern {
    fn covers(&self, device: &str) -> bool {
        let is_digit = |c: char| c.is_ascii_digit();
        device.strip_prefix(&self.name).is_some_and(|rest| match self.reach {
            Reach::Exact => rest.is_empty(),
            Reach::Prefix => true,
            Reach::PrefixOfWholeNumbers => {
                !(self.name.ends_with(is_digit) && rest.starts_with(is_digit))
            }
        })
    }
}

fn clean(text: &str) -> &str {
    text.trim_matches(is_noise)
}

fn strip_mark(text: &str, mark: char) -> (bool, &str) {
    let text = clean(text);
    text.strip_prefix(mark).map_or((false, text), |rest| (true, clean(rest)))
}

/// The entries that UCX's `mlx5_[0-3]:1` stands for. An entry without a range stands for itself.
fn written_out(entry: &str) -> Box<dyn Iterator<Item = String> + '_> {
    let range = || {
        let (before, rest) = entry.split_once('[')?;
        let (range, after) = rest.split_once(']')?;
        let (first, last) = range.split_once('-')?;
        let numbers = first.parse::<u32>().ok()?..=last.parse().ok()?;
        (!numbers.is_empty()).then(|| numbers.map(move |number| format!("{before}{number}{after}")))
    };
    match range() {
        Some(entries) => Box::new(entries),
        None => Box::new(std::iter::once(entry.into())),
    }
}

/// The name and the port. NCCL's rail and plane may follow those, and choose nothing.
///
/// An entry that is mistyped is refused. NCCL and UCX pass over it, and so go on to use a device
/// that was meant to be left out.
fn split_entry<'e>(entry: &'e str, devices: &[String]) -> Result<(&'e str, Option<u8>)> {
    let mut fields = entry.splitn(4, [':', '/']).map(clean);
    let name = fields.next().unwrap_or_default();
    let port = fields.next().filter(|port| !port.is_empty());
    let no_such_device = |hint: &str| {
        let names = if devices.is_empty() { "none".into() } else { devices.join(", ") };
        let message = format!("there is no RDMA device named {}. {hint}", Quoted(entry));
        Error::new(ErrorKind::NoDevice, message).and(format_args!("The devices are: {names}"))
    };
    if let Some(hint) = fault_of_name(name).filter(|_| !devices.iter().any(|it| it == name)) {
        return Err(no_such_device(hint));
    }
    let is_number = |field: &&str| field.bytes().all(|byte| byte.is_ascii_digit());
    let fault = match port.map(|port| port.parse::<u8>().map_err(|_| port)).transpose() {
        Err(port) => format!("{} is no port number", Quoted(port)),
        Ok(port) => match fields.find(|field| !is_number(field)) {
            None => return Ok((name, port)),
            Some(field) => format!("{} is no number of a rail or a plane", Quoted(field)),
        },
    };
    let form = "Write an entry as NAME or NAME:PORT, and put commas between entries";
    Err(if devices.iter().any(|device| device == name) {
        Error::invalid(format!("the device is given as {}, and {fault}", Quoted(entry))).and(form)
    } else {
        no_such_device(&format!("{fault}. {form}"))
    })
}

fn fault_of_name(name: &str) -> Option<&'static str> {
    let is_usual = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    Some(match name.chars().find(|&c| !is_usual(c)) {
        None if name.is_empty() => "Begin each entry with a name, not with a port or a path",
        None if name == "all" => "Only UCX has that word, and only when it stands alone",
        None => return None,
        Some('^' | '=') => {
            "Only the whole list can begin with `^`, `=` or `^=`. Give the value of a variable \
             without its name"
        }
        Some('[' | ']') => "An entry can have one range, written as in mlx5_[0-3]",
        Some('*' | '?') => "There are no wildcards; give the start of a name, such as mlx5",
        Some(c) if c == ';' || c.is_whitespace() => "Put commas between the names of a list",
        Some(_) => "Names in a list have only ASCII letters, digits, `_`, `-` and `.`",
    })
}

#[cfg(test)]
mod tests {
    use super::Dialect::{Either, Nccl, Ucx};
    use super::*;

    fn parse(text: &str, dialect: Dialect) -> Result<(DeviceFilter, [String; 4])> {
        let devices = ["mlx5_0", "mlx5_1", "mlx5_10", "rxe0"].map(String::from);
        Ok((DeviceFilter::parse(text, dialect, &devices)?, devices))
    }

    #[test]
    fn a_device_with_an_unusual_name_takes_a_port_too() {
        let filter = DeviceFilter::parse("nic+0:2", Either, &["nic+0".into()]).unwrap();
        assert_eq!(filter.ports("nic+0", 2), [2]);
    }

    /// Each device has two ports. One that is taken whole is given without a port.
    fn chosen(text: &str, dialect: Dialect) -> String {
        let (filter, devices) = parse(text, dialect).unwrap();
        let describe = |name: &String| match filter.ports(name, 2)[..] {
            [] => None,
            _ if !filter.may_take(name) => panic!("{text:?} has ports on {name}"),
            [1, 2] => Some(name.clone()),
            ref ports => Some(format!("{name}{ports:?}")),
        };
        devices.iter().filter_map(describe).collect::<Vec<_>>().join(" ")
    }

    const ALL: &str = "mlx5_0 mlx5_1 mlx5_10 rxe0";

    #[test]
    fn what_nccl_and_ucx_agree_on_holds_in_every_dialect() {
        for (text, expected) in [
            ("mlx5_0,rxe0", "mlx5_0 rxe0"),
            ("rxe0:2,mlx5_0:1,,mlx5_0:1,", "mlx5_0[1] rxe0[2]"),
            ("mlx5_0,mlx4_0,eth0", "mlx5_0"),
            ("^mlx5_0,rxe0:1", "mlx5_1 mlx5_10 rxe0[2]"),
            ("^mlx4_0", ALL),
            ("mlx5_0:9", "mlx5_0[9]"),
        ] {
            for dialect in [Nccl, Ucx, Either] {
                assert_eq!(chosen(text, dialect), expected, "{text:?} in {dialect:?}");
            }
        }
    }

    #[test]
    fn where_they_differ_each_keeps_its_own_rule() {
        for (text, nccl, ucx, either) in [
            ("mlx5_1", "mlx5_1 mlx5_10", "mlx5_1", "mlx5_1"),
            ("^mlx5_1", "mlx5_0 rxe0", "mlx5_0 mlx5_10 rxe0", "mlx5_0 mlx5_10 rxe0"),
            ("mlx5", "mlx5_0 mlx5_1 mlx5_10", "", "mlx5_0 mlx5_1 mlx5_10"),
            ("^mlx", "rxe0", ALL, "rxe0"),
            ("", ALL, "", ""),
            ("^", "", ALL, ALL),
        ] {
            assert_eq!([Nccl, Ucx, Either].map(|it| chosen(text, it)), [nccl, ucx, either]);
        }
    }

    #[test]
    fn the_forms_that_only_one_of_them_has_are_read() {
        for (text, dialect, expected) in [
            ("=mlx5_1", Nccl, "mlx5_1"),
            ("=mlx5", Nccl, ""),
            ("^=mlx5_1,rxe0", Nccl, "mlx5_0 mlx5_10"),
            ("=mlx5_0:1:0:0,mlx5_1::0:1", Nccl, "mlx5_0[1] mlx5_1"),
            ("all", Ucx, ALL),
            ("mlx5_[0-3]:2", Ucx, "mlx5_0[2] mlx5_1[2]"),
            ("^mlx5_[1-10],rxe0:[1-1]", Ucx, "mlx5_0 rxe0[2]"),
        ] {
            assert_eq!([chosen(text, dialect), chosen(text, Either)], [expected; 2]);
        }
    }

    #[test]
    fn the_name_of_a_device_is_never_taken_for_another() {
        let takes = |text: &str, devices: &[&str]| {
            let devices: Vec<String> = devices.iter().map(|&name| name.into()).collect();
            let filter = DeviceFilter::parse(text, Either, &devices).unwrap();
            devices.into_iter().filter(|name| filter.may_take(name)).collect::<Vec<_>>()
        };
        assert_eq!(takes("mlx5_1", &["mlx5_10"]), [""; 0]);
        assert_eq!(takes("rxe:1", &["rxe0", "rxe"]), ["rxe"]);
        assert_eq!(takes("all", &["rxe0", "all"]), ["all"]);
        assert_eq!(takes("a,b:c", &["a", "a,b:c"]), ["a,b:c"]);
    }

    #[test]
    fn what_pasting_adds_changes_nothing() {
        for text in [
            "\"^mlx5_0,rxe0:1\"",
            "\u{feff}^mlx5_0, rxe0:1\r\n",
            " ^ 'mlx5_0',\n\u{a0}“rxe0/1”\u{200b}",
        ] {
            assert_eq!(chosen(text, Either), "mlx5_1 mlx5_10 rxe0[2]", "{text:?}");
        }
    }

    #[test]
    fn a_mistyped_entry_is_refused_and_never_passed_over() {
        for (text, words) in [
            ("^mlx5_0 mlx5_1", "Put commas"),
            ("^mlx5_0;mlx5_1", "Put commas"),
            ("mlx5_0:1 mlx5_1:1", r#""1 mlx5_1" is no port number"#),
            ("mlx5_0,^mlx5_1", "Only the whole list"),
            ("=^mlx5_1", "Only the whole list"),
            ("NCCL_IB_HCA=mlx5_0", "without its name"),
            ("^mlx5*", "no wildcards"),
            ("^mlx5_[3-1]", "one range"),
            ("mlx5_[0,1]", "one range"),
            ("^ml\u{445}5_0", r#"named "ml\u{445}5_0""#),
            ("mlx5_0\u{ff0c}mlx5_1", r"\u{ff0c}"),
            ("mlx5_0:256", r#""256" is no port number"#),
            ("mlx5_0:1:0:0:0", r#""0:0" is no number of a rail"#),
            ("0000:3b:00.0", "The devices are: mlx5_0, "),
            ("/dev/infiniband/uverbs0", "not with a port or a path"),
            ("all,rxe0", "stands alone"),
            ("mlx5_[0-4000000000]", "more than 1024 entries"),
        ] {
            let error = parse(text, Either).unwrap_err().to_string();
            assert!(error.contains(words), "{text:?}: {error}");
        }
    }
}
