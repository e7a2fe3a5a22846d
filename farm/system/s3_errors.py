"""What to do about each refusal that AWS S3, MinIO, Ceph and Huawei's OBS can give to farm's requests."""

LOGIN = "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN, or AWS_PROFILE"
PLACE = "Check its name, AWS_ENDPOINT_URL and AWS_DEFAULT_REGION"
NOT_S3 = "Check that AWS_ENDPOINT_URL names the service's S3 port, and that no proxy answers in its place"
CERTIFICATE = (
    "Check the host name in AWS_ENDPOINT_URL, and name the certificate of the authority that signed it "
    "in AWS_CA_BUNDLE"
)
PASSING_STATUSES = (408, 429, 499, 500, 502, 503, 504)
PASSING_CODES = (
    "RequestTimeout",
    "SlowDown",
    "OperationAborted",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "KMS.ThrottlingException",
    "XMinioBackendDown",
)
# Each fix with its codes. A number is the status of an answer that has no code, as to a HEAD request.
_CODES = {
    "A store needs the rights to list, read, write and delete. Name one that you may only read in "
    "cache_from": "AccessDenied UnauthorizedAccess",
    LOGIN: "InvalidAccessKeyId InvalidSecurity InvalidToken InvalidTokenId MissingSecurityHeader "
    "MissingAuthenticationToken CredentialsNotSupported XMinioInvalidIAMCredentials 401",
    "Check AWS_SECRET_ACCESS_KEY, and that no proxy changes the Host header": "SignatureDoesNotMatch",
    "Renew the credentials. farm reads their file again whenever it changes, but never the variables": (
        "ExpiredToken TokenRefreshRequired"
    ),
    "Set this host's clock": "RequestTimeTooSkewed RequestExpired",
    "Check its name and AWS_ENDPOINT_URL, or create the bucket": "NoSuchBucket",
    "Use only lower-case letters, digits, dots and hyphens in the bucket's name": "InvalidBucketName",
    "Set AWS_DEFAULT_REGION and AWS_ENDPOINT_URL to the bucket's region": (
        "AuthorizationHeaderMalformed PermanentRedirect TemporaryRedirect Redirect InvalidRegion "
        "IllegalLocationConstraintException IncorrectEndpoint 301 302 307 308"
    ),
    "Add ?addressing_style=virtual to its URL": "VirtualHostDomainRequired",
    "Use https in AWS_ENDPOINT_URL": "XMinioInsecureClientRequest",
    "The bucket is full. Raise its quota, or run `farm cache gc --limit SIZE`": (
        "QuotaExceeded InsufficientStorageSpace XMinioAdminBucketQuotaExceeded"
    ),
    "The service's disks are full. Add space, or run `farm cache gc --limit SIZE`": "XMinioStorageFull 507",
    "Pay the account's bill, or top up its balance": "InArrearOrInsufficientBalance InsufficientBalance",
    "The account is disabled, or may not use this service. Ask its provider": (
        "AccountProblem AllAccessDisabled NotSignedUp InvalidPayer UserSuspended DeregisterUserId"
    ),
    "The object is in an archive class. Let the lifecycle rule delete old objects, and not move them": (
        "InvalidObjectState"
    ),
    "Turn the bucket's versioning off, and remove the old versions": "MaxVersionsExceeded",
    "Check that the bucket's encryption key is enabled, and that these credentials may use it": (
        "KMS XMinioEncryptionError"
    ),
    "Let the service, and any proxy before it, take requests of 6 MiB": (
        "EntityTooLarge MaxMessageLengthExceeded 413"
    ),
    "Let the service take a large file in parts of 5 MiB": "EntityTooSmall InvalidPart InvalidPartOrder",
    "Data was changed on its way. Check the network, and any proxy": (
        "BadDigest InvalidDigest XAmzContentSHA256Mismatch XAmzContentChecksumMismatch MissingContentLength"
    ),
    "The service has damaged an object. Check its disks": "XMinioObjectTampered",
    "Use a short prefix of letters, digits, hyphens and slashes, under which nothing else is kept": (
        "KeyTooLongError InvalidURI XMinioInvalidObjectName XMinioInvalidResourceName "
        "XMinioObjectExistsAsDirectory"
    ),
    "Use a bucket with no object lock, that asks for no special encryption or checksum headers": (
        "InvalidRequest InvalidBucketState MissingContentMD5"
    ),
    "Give the proxy's user and password in HTTPS_PROXY, or list the service in NO_PROXY": "407",
    NOT_S3: "NotImplemented MethodNotAllowed InvalidArgument FsNotSupport 405 501",
}
_FIXES = {code: fix for fix, codes in _CODES.items() for code in codes.split()}


def fix_for(code: str, status: int) -> str:
    """A code may have a family before a dot, as in KMS.DisabledException."""
    return _FIXES.get(code.partition(".")[0]) or _FIXES.get(str(status)) or f"{PLACE}, and the service's log"
