"""`farm nightly`: a matrix of trees and SOCs as one build, archived and compared with the night before."""
