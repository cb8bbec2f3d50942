//! What is left of an error after `?`.

use std::error::Error as _;
use std::io;
use std::panic::{RefUnwindSafe, UnwindSafe};

use qpair::*;

use crate::support::*;

fn source<E: std::error::Error + 'static>(error: &dyn std::error::Error) -> &E {
    error.source().unwrap().downcast_ref().unwrap()
}

#[test]
fn a_full_queue_is_still_known_after_the_question_mark() {
    let rig = Rig::new();
    let mut qp = rig.init::<Ud>(QpConfig::default().recv_depth(1));
    qp.post_recv(0, ()).unwrap();
    let mut refused = || qp.post_recv(1, rig.buffer(b"")).unwrap_err();

    let ours = Error::from(refused());
    assert_eq!((ours.kind(), ours.post_error()), (ErrorKind::Post, Some(PostError::QueueFull)));
    assert_eq!(*source::<PostError>(&ours.clone()), PostError::QueueFull);
    let boxed: Box<dyn std::error::Error> = refused().into();
    assert_eq!(*source::<PostError>(&*boxed), PostError::QueueFull);
    let standard = io::Error::from(refused());
    assert_eq!(*source::<PostError>(&standard), PostError::QueueFull);
    assert_eq!(standard.downcast::<Error>().unwrap().post_error(), Some(PostError::QueueFull));
}

#[test]
fn every_error_passes_through_io_result_with_its_source() {
    let mut rig = Rig::new();
    let mut flushed = || -> io::Result<()> {
        let mut qp = rig.pd.create_qp::<Ud>(&rig.cq, QpConfig::default())?.into_init()?;
        qp.post_recv(1, ())?;
        drop(qp);
        rig.cq.wait(PATIENCE)?.result()?;
        Ok(())
    };
    assert!(source::<CompletionError>(&flushed().unwrap_err()).status().is_flush());

    let _fault = interpose::fail("ibv_modify_qp", libc::EINVAL);
    assert_eq!(source::<io::Error>(&flushed().unwrap_err()).raw_os_error(), Some(libc::EINVAL));
    assert!(Device::open("no_such_0").unwrap_err().source().is_none());

    fn crosses_a_panic<T: UnwindSafe + RefUnwindSafe>() {}
    crosses_a_panic::<(Error, Refused<(), Error>)>();
}

#[test]
fn only_the_error_that_has_the_queue_pair_says_so() {
    let rig = Rig::new();
    let qp = rig.pd.create_qp::<Ud>(&rig.cq, QpConfig::default()).unwrap();
    let failed = qp.into_init_with(Attrs::new().port(200)).unwrap_err();
    assert_mentions(&failed, &["handed back in RESET"]);
    assert!(!Error::from(failed).to_string().contains("handed back"));
}

/// What anyhow and eyre print: the error, and then each of its sources.
#[track_caller]
fn assert_said_once(error: &(dyn std::error::Error + 'static), sentence: &str) {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    let lines: Vec<String> = chain.map(ToString::to_string).collect();
    assert_mentions(&lines[0], &[sentence]);
    for (at, line) in lines.iter().enumerate().skip(1) {
        let is_new = lines[..at].iter().all(|above| !above.contains(line));
        assert!(is_new && !line.contains(sentence), "{lines:#?}");
    }
}

#[track_caller]
fn assert_said_once_in_every_form<E>(mut fail: impl FnMut() -> E, sentence: &str)
where
    E: std::error::Error + Into<Error> + Into<io::Error> + 'static,
{
    assert_said_once(&fail(), sentence);
    assert_said_once(&Into::<Error>::into(fail()).context("in a test"), sentence);
    assert_said_once(&Into::<io::Error>::into(fail()), sentence);
}

#[test]
fn a_chain_of_sources_says_each_thing_once() {
    let mut rig = Rig::new();
    let mut qp = rig.init::<Ud>(QpConfig::default().recv_depth(1));
    qp.post_recv(0, ()).unwrap();
    assert_said_once_in_every_form(|| qp.post_recv(1, ()).unwrap_err(), "the queue is full");
    assert_mentions(&format!("{:#}", PostError::QueueFull), &["poll its completions"]);

    drop(qp);
    let flushed = rig.next().result().unwrap_err();
    assert_said_once_in_every_form(|| flushed, "on QP");
    let converted = Error::from(flushed);
    assert_eq!(*source::<CompletionError>(&converted), flushed);
    assert_eq!(format!("{:#}", converted.source().unwrap()), flushed.to_string());

    let pool = || rig.pd.alloc_pool(1, 8).unwrap();
    let busy = || {
        let pool = pool();
        let _taken = pool.take();
        pool.deregister().unwrap_err()
    };
    let refused = busy();
    assert_said_once_in_every_form(busy, &refused.reason().to_string());
    assert_eq!(source::<Error>(&refused).kind(), ErrorKind::Busy);

    let _fault = interpose::fail("ibv_modify_qp", libc::EINVAL);
    let step = || rig.pd.create_qp::<Ud>(&rig.cq, QpConfig::default()).unwrap().into_init();
    assert_said_once_in_every_form(|| step().unwrap_err(), "EINVAL");
    let failed = step().unwrap_err();
    let inner = source::<Error>(&failed);
    assert_eq!(inner.os_error(), Some(libc::EINVAL));
    assert_eq!(inner.clone().to_string(), failed.error().to_string());
}
