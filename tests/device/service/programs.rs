//! Other people's protocols on a stream: hyper's HTTP/2, and tokio-util's framed codec.
//! `tests/wire` runs these too.

use futures_util::future::join_all;
use futures_util::{SinkExt, StreamExt};
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use qpair::service::Stream;
use support::pattern;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

fn payload(index: usize, most: usize) -> Bytes {
    Bytes::from(pattern(most)).slice(index * 7919 % most..)
}

/// Answers each request with its own body, and its path in a header.
pub async fn serve_http2(stream: Stream) {
    let answer = |request: Request<Incoming>| async move {
        Response::builder().header("asked", request.uri().path()).body(request.into_body())
    };
    let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    server
        .serve_connection(TokioIo::new(stream), hyper::service::service_fn(answer))
        .await
        .unwrap();
}

/// Makes all the requests at once, and gives the bytes that it verified.
pub async fn ask_http2(stream: Stream, requests: usize, most: usize) -> usize {
    let handshake =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream));
    let (client, connection) = handshake.await.unwrap();
    let asking = join_all((0..requests).map(|index| {
        let mut client = client.clone();
        let body = payload(index, most);
        async move {
            let request =
                Request::post(format!("http://rdma/{index}")).body(Full::new(body.clone()));
            let response = client.send_request(request.unwrap()).await.unwrap();
            assert_eq!(response.headers()["asked"], format!("/{index}"));
            assert!(response.collect().await.unwrap().to_bytes() == body, "request {index}");
            body.len()
        }
    }));
    drop(client);
    let (lengths, closed) = tokio::join!(asking, connection);
    closed.unwrap();
    lengths.iter().sum()
}

pub async fn echo_frames(stream: Stream) {
    let (sink, frames) = Framed::new(stream, LengthDelimitedCodec::new()).split();
    frames.map(|frame| frame.map(Bytes::from)).forward(sink).await.unwrap();
}

/// Gives the bytes that it verified.
pub async fn exchange_frames(stream: Stream, count: usize, most: usize) -> usize {
    let frames: Vec<Bytes> = (0..count).map(|index| payload(index, most)).collect();
    let (mut sink, answers) = Framed::new(stream, LengthDelimitedCodec::new()).split();
    let send = async {
        for frame in &frames {
            sink.send(frame.clone()).await.unwrap();
        }
        sink.close().await.unwrap();
    };
    let ((), answers) = tokio::join!(send, answers.map(Result::unwrap).collect::<Vec<_>>());
    assert!(answers == frames, "{} frames came back", answers.len());
    frames.iter().map(Bytes::len).sum()
}
