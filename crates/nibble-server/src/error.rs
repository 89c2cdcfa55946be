//! Errors as OpenAI's API gives them.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use nibble_generate::reply::BadField;
use serde_json::{Value, json};

/// A message may quote the request, which can be large.
const MOST_MESSAGE_BYTES: usize = 1000;

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    message: String,
    /// The field that caused it.
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(MOST_MESSAGE_BYTES));
        Self { status, message, param: None, code: None }
    }

    pub fn unavailable(message: &str) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    /// Why an answer has failed. That is the server's fault, unless it names a field of the request.
    pub fn of_answer(error: anyhow::Error) -> Self {
        if error.is::<BadField>() {
            return error.into();
        }
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

/// The library's errors in preparing a request are the request's fault.
impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        let message = format!("{error:#}");
        // Clients shorten their conversations when they see this code.
        let code = message.ends_with("shorten it").then_some("context_length_exceeded");
        let param = error.downcast_ref::<BadField>().map(ToString::to_string);
        Self { param, code, ..Self::new(StatusCode::BAD_REQUEST, message) }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let advice = match self.status {
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Some([(header::RETRY_AFTER, "1")]),
            _ => None,
        };
        (self.status, advice, json_response(&self.body())).into_response()
    }
}

pub fn json_response(body: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}
