use std::net::SocketAddr;

use rcgen::{CertifiedKey, KeyPair};
use rustls::{RootCertStore, ServerConfig, pki_types::PrivateKeyDer, server::WebPkiClientVerifier};
use tempfile::NamedTempFile;
use tokio::net::{TcpListener, TcpStream};

use super::{
    backend::{MockBackend, Reply},
    *,
};

fn self_signed() -> CertifiedKey<KeyPair> {
    rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap()
}

fn file(pem: String) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, pem).unwrap();
    file
}

fn path(file: &NamedTempFile) -> &str {
    file.path().to_str().unwrap()
}

/// Serves TLS in front of `backend`, to that one client alone, and returns the URL.
#[expect(deprecated, reason = "ring is the only provider that is built")]
async fn front(
    backend: SocketAddr,
    server: &CertifiedKey<KeyPair>,
    client: &CertifiedKey<KeyPair>,
) -> String {
    let mut clients = RootCertStore::empty();
    clients.add(client.cert.der().clone()).unwrap();
    let key = PrivateKeyDer::try_from(server.signing_key.serialize_der()).unwrap();
    let mut config = ServerConfig::builder()
        .with_client_cert_verifier(
            WebPkiClientVerifier::builder(clients.into())
                .build()
                .unwrap(),
        )
        .with_single_cert(vec![server.cert.der().clone()], key)
        .unwrap();
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            if let Ok(mut outer) = acceptor.accept(stream).await {
                let mut inner = TcpStream::connect(backend).await.unwrap();
                tokio::spawn(
                    async move { tokio::io::copy_bidirectional(&mut outer, &mut inner).await },
                );
            }
        }
    });
    url
}

#[tokio::test]
async fn mutual_tls_delivers_to_the_trusted_server_and_no_other() {
    let (server, impostor, client) = (self_signed(), self_signed(), self_signed());
    let pems = [
        server.cert.pem(),
        client.cert.pem(),
        client.signing_key.serialize_pem(),
    ];
    let [roots, certificate, key] = pems.map(file);
    let variables = [
        ("CERTIFICATE", path(&roots)),
        ("CLIENT_CERTIFICATE", path(&certificate)),
        ("TRACES_CLIENT_KEY", path(&key)),
    ];
    for protocol in PROTOCOLS {
        let backend = MockBackend::start(&[Reply::Accept]).await;
        let url = front(backend.address, &server, &client).await;
        assert_account(
            &*export(&to_endpoint(&url, protocol), &variables, 2).await,
            2,
            &[],
        );

        let url = front(backend.address, &impostor, &client).await;
        let (exporter, _) = start(&to_endpoint(&url, protocol), &variables);
        exporter.sink()(writes(1));
        until(|| logged(&url).concat().contains("invalid peer certificate")).await;
        assert_eq!(backend.spans().len(), 2);
    }
}
