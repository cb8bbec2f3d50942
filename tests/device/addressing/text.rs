//! Names, addresses and endpoints as users type or paste them.

use qpair::*;

use crate::support::*;

#[test]
fn a_device_is_taken_with_its_port() {
    let default = Device::open_default().unwrap();
    let name = default.name();
    let port = default.port();
    for text in [
        format!("{name}:{port}"),
        format!("{name}/{port}"),
        format!("\u{feff}\"{name}:{port}\"\r\n"),
        format!("mlx9_9, {name}:{port}"),
        format!("={name}:{port}:0:0"),
    ] {
        for device in [Device::open(&text).unwrap(), Device::open_any_state(&text).unwrap()] {
            assert_eq!((device.name(), device.port()), (name, port));
        }
    }
    for (text, words) in [
        (format!("{name}:9"), "no port 9"),
        (format!("{name}:one"), r#""one" is no port number"#),
        ("mlx9_8,mlx9_9".into(), r#"named "mlx9_8" or "mlx9_9". The devices are"#),
        (format!("^{}", Device::names().unwrap().join(",")), "leaves out every device"),
        ("lo".into(), "lo is a network interface"),
        (String::new(), "the name is empty"),
        ("^all".into(), "takes no device"),
        ("mlx9_9:1".into(), r#"named "mlx9_9""#),
        ("ml\u{445}5_0".into(), r#"named "ml\u{445}5_0""#),
    ] {
        assert_mentions(&Device::open(&text).unwrap_err(), &[words]);
        assert_mentions(&Device::open_any_state(&text).unwrap_err(), &[words]);
    }
    let twice = Selector::default().device(format!("{name}:1")).port(2);
    assert_mentions(&Device::open_with(&twice).unwrap_err(), &["the port is set to 2"]);
}

#[test]
fn what_is_invisible_in_an_interfaces_name_is_shown() {
    for (name, shown) in [
        ("eth0\n", r#""eth0\n""#),
        ("eth0 ", r#""eth0 ""#),
        ("\u{feff}eth0", r#""\u{feff}eth0""#),
        ("\u{435}th0", r#""\u{435}th0""#),
    ] {
        let error = Device::open_with(&Selector::default().interface(name)).unwrap_err();
        assert_mentions(&error, &[&format!("on interface {shown}")]);
    }
}

#[test]
fn a_gid_is_read_as_other_tools_write_it() {
    for (text, gid) in [
        ("[2001:db8::1]", "2001:db8::1"),
        ("fe80::1%eth0.7", "fe80::1"),
        ("[fe80::1]%eth0", "fe80::1"),
        ("\u{feff}\"[fe80::1%2]\"\r\n", "fe80::1"),
        ("0000:0000:0000:0000:0000:ffff:c000:0201", "192.0.2.1"),
        ("00:00:00:00:00:00:00:00:00:00:255:255:192:00:02:01", "192.0.2.1"),
        (" GID: 254:128:00:00:00:00:00:00:00:00:00:00:00:00:00:16", "fe80::10"),
    ] {
        assert_eq!(text.parse::<Gid>().unwrap().to_string(), gid);
    }
    let short = "00:".repeat(14) + "01";
    let long = "00:".repeat(16) + "01";
    for text in ["", "[fe80::1]:80", "192.0.2.1/24", "fe80::1%", "fe80::1%a/64", &short, &long] {
        assert_mentions(&text.parse::<Gid>().unwrap_err(), &[&format!("{text:?} is no GID")]);
    }
}

#[test]
fn an_endpoint_that_is_refused_says_what_was_found() {
    let good = Rig::new().init::<Ud>(QpConfig::default()).endpoint().to_string();
    for (text, words) in [
        (String::new(), &["is empty"][..]),
        (" \r\n".into(), &["is empty", r#"" \r\n""#]),
        (format!("\x1b[32m{good}\x1b[0m"), &[r#""\u{1b}[32mqpair:"#, "colour codes"]),
        (format!("{good}\x1b[0m"), &[r"'\u{1b}' is no hex digit", "colour codes"]),
        (format!("\u{200e}{good}"), &[r#""\u{200e}qpair:"#, "invisible"]),
        (format!("Endpoint: {good}"), &[r#""Endpoint: qpair:"#]),
        (good.repeat(10_000), &["too long"]),
    ] {
        let error = text.parse::<Endpoint>().unwrap_err();
        assert_mentions(&error, words);
        assert!(error.to_string().len() < 300 && !error.to_string().contains(char::is_control));
    }
    assert_mentions(&"\x1b[1m".parse::<RemoteSlice>().unwrap_err(), &["colour codes"]);
    assert_mentions(&Endpoint::from_bytes(b"").unwrap_err(), &["empty"]);
    assert_mentions(&Endpoint::from_bytes(good.as_bytes()).unwrap_err(), &["but with \"qpair:"]);
}
